"""Progress of long work: a bar with the time left on a terminal or in Jupyter, and plain lines elsewhere."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger("mixmin")

_SECONDS_BETWEEN_LINES = 15.0

Status = Callable[[int], str]


def track(work: range, title: str, status: Status | None = None) -> Iterator[int]:
    """Iterate over `work`. `status` describes how far it has come; without it, no count is shown.

    A level above INFO on the `mixmin` logger hides it. The lines go to that logger, which the commands show.
    """
    if not work or log.disabled or log.level > logging.INFO:
        yield from work
    elif sys.stderr.isatty() or "ipykernel" in sys.modules:
        yield from _with_bar(work, title, status or _percent(work))
    else:
        yield from _with_lines(work, title, status)


@contextmanager
def quietly() -> Iterator[None]:
    """For work whose progress is no news."""
    disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = disabled


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _percent(work: range) -> Status:
    return lambda done: f"{min(1, done / work.stop):.0%}"


def _with_bar(work: range, title: str, status: Status) -> Iterator[int]:
    layout = "{desc}: |{bar}| {remaining} left{postfix}"
    with tqdm(
        desc=title, total=work.stop, initial=work.start, postfix=status(work.start), bar_format=layout
    ) as bar:
        for position in work:
            yield position
            done = min(position + work.step, work.stop)
            bar.set_postfix_str(status(done), refresh=False)
            bar.update(done - position)


def _with_lines(work: range, title: str, status: Status | None) -> Iterator[int]:
    started = shown = time.monotonic()
    for count, position in enumerate(work, start=1):
        yield position
        now = time.monotonic()
        if now - shown > _SECONDS_BETWEEN_LINES and count < len(work):
            left = (now - started) / count * (len(work) - count)
            log.info(
                "%s: %s, %s left", title, (status or _percent(work))(position + work.step), duration(left)
            )
            shown = now
    if status is not None or shown > started:
        log.info("%s: %s, took %s", title, (status or _percent(work))(work.stop), duration(now - started))

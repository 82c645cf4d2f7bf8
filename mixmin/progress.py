"""Progress of long work: a bar with the time left on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger("mixmin")

_SECONDS_BETWEEN_LINES = 15.0

Status = Callable[[int], str]


def track(work: range, title: str, status: Status | None = None) -> Iterator[int]:
    """Iterate over `work`. `status` describes how far it has come; without it, no count is shown.

    Progress shows when the `mixmin` logger passes INFO, as it does under the commands.
    """
    if not work or not log.isEnabledFor(logging.INFO):
        yield from work
    elif sys.stderr.isatty():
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
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with Progress(*columns, console=Console(stderr=True), speed_estimate_period=300) as bar:
        task = bar.add_task(title, total=work.stop, completed=work.start, status=status(work.start))
        for position in work:
            yield position
            done = min(position + work.step, work.stop)
            bar.update(task, completed=done, status=status(done))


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

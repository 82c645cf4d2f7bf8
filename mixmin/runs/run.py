"""What the stages of one job share."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mixmin.config import Config, load_config
from mixmin.data.private import PrivateData
from mixmin.progress import log
from mixmin.runs.folder import RunFolder, public_cache
from mixmin.runs.lineage import Lineage, Start, read_start
from mixmin.storage import read_json, write_json
from mixmin.tasks import Context, Task, make_task
from mixmin.training.ranks import Ranks

ConfigLike = Config | str | os.PathLike[str]

_current: ContextVar[Run | None] = ContextVar("run", default=None)


@dataclass
class Run:
    config: Config
    folder: RunFolder
    ranks: Ranks
    lender: str | None = None
    """The id of the run whose weights this one was given, as a sweep's candidates are."""

    @cached_property
    def task(self) -> Task:
        return make_task(
            Context(self.config, self.ranks, public_cache(self.config), self.folder.private / "cache")
        )

    @cached_property
    def start(self) -> Start:
        return read_start(self.config, self.task.stored)

    @property
    def start_lineage(self) -> Lineage:
        return self.start.lineage

    @cached_property
    def private_data(self) -> PrivateData[Any]:
        return self.task.read_private()

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Note a stage's time and the process's peak memory in private/resources.json, for the report."""
        started = time.monotonic()
        yield
        if self.ranks.leads:
            file = self.folder.private / "resources.json"
            used = {"seconds": round(time.monotonic() - started, 1), "peak_bytes": self.ranks.peak_bytes()}
            write_json(file, (read_json(file) if file.exists() else {"format": 1}) | {stage: used})


@contextmanager
def open_run(config: ConfigLike, make: Callable[[Config, RunFolder, Ranks], Run] = Run) -> Iterator[Run]:
    """Lock the run's folder. Opened again from inside, it is the same run, with the data that it has read."""
    if not isinstance(config, Config):
        config = load_config(config)
    if (current := _current.get()) is not None and current.config is config:
        yield current
        return
    run = make(config, RunFolder.of(config), Ranks.join(config.compute))
    with ExitStack() as cleanup:

        def lock() -> None:
            cleanup.callback(run.folder.lock().release)

        run.ranks.from_leader(lock)
        if not run.ranks.leads:
            cleanup.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        cleanup.callback(_current.reset, _current.set(run))
        yield run

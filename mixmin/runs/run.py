"""What the stages of one job share."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, overload

import torch

from mixmin.config import Config, load_config
from mixmin.config.defaults import DEFAULTS
from mixmin.data.private import PrivateData
from mixmin.data.records import Records
from mixmin.errors import InputError
from mixmin.migration import migrate_folder
from mixmin.privacy.keys import SecretKey, tag_units
from mixmin.privacy.plan import Plan
from mixmin.privacy.split import Partition
from mixmin.progress import log
from mixmin.runs.account import Account
from mixmin.runs.folder import BACKBONE, MODEL, RunFolder, public_cache
from mixmin.runs.initial_model import InitialModel, read_initial_model
from mixmin.runs.planning import may_lack_ranges, plan_name, plan_of, with_derived_epsilon
from mixmin.runs.share import charged_share, forecast_share
from mixmin.runs.stored_config import StoredConfig, read_config, write_config
from mixmin.runs.update import as_update
from mixmin.runs.weights_file import with_pinned_commit
from mixmin.storage import read_json, write_json
from mixmin.tasks import Context, Task, make_task
from mixmin.training.ranks import Ranks

ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]
SomeRun = TypeVar("SomeRun", bound="Run")

_current: ContextVar[tuple[Config, Run] | None] = ContextVar("run", default=None)
"""The open run, after the config as it was given."""


@dataclass
class Run:
    config: Config
    folder: RunFolder
    ranks: Ranks
    has_stated_total: bool = False
    """Whether the user has been told what this job does to the data set's total."""
    held: Sequence[str] = field(default=(), kw_only=True)
    """Keys that the user once wrote and has taken out, whose values the folder keeps."""

    def resolve(self, *, rerun: bool = False, defaults: Mapping[str, Any] = {}) -> None:
        """Settle the keys that the config leaves out: as the folder has run with them, or else by `defaults`,
        or else by today's. All ranks call this. It reads nothing private."""
        stored = self.ranks.from_leader(lambda: read_config(self.folder, self.config))
        settled = {**defaults, **stored.left_out_of(self.config, rerun=rerun)}
        self.held = [key for key in stored.given if key in settled]
        if kept := [key for key in self.held if settled[key] != self.config.value_of(key)]:
            log.info("As in this folder's last run: %s", ", ".join(f"{key}: {settled[key]}" for key in kept))
        self.config = self.config.with_defaults(settled)
        for key, default in DEFAULTS.items():
            is_open = not default.value or self.config.value_of(key) is None
            if is_open and not (key in settled or self.config.gives(key)):
                before, self.config = self.config, self.config.with_defaults(self.task.default_of(key))
                # The sources are the same without learning, and reading them again takes time.
                if self.config is not before and key != "mixture.method":
                    del self.task
        self.config = with_derived_epsilon(self.config)

    def store_config(self, *, keeping: Sequence[str]) -> None:
        """For the leading rank alone. `keeping` names keys that an earlier stage ran with otherwise."""
        now = StoredConfig.of(self.config, self.held)
        write_config(
            self.folder, now.keeping(keeping, read_config(self.folder, self.config)) if keeping else now
        )

    @cached_property
    def task(self) -> Task:
        return self.new_task(self.folder.private / "cache")

    def new_task(self, private_cache: Path) -> Task:
        config = with_pinned_commit(self.config, self.folder.release)
        return make_task(Context(config, self.ranks, public_cache(config), private_cache))

    @cached_property
    def initial(self) -> InitialModel:
        return read_initial_model(self.config, self.task)

    @cached_property
    def private_data(self) -> PrivateData[Any]:
        return self._of_this_run(self.task.read_private(), tell=True)

    def _of_this_run(self, data: PrivateData[Any], *, tell: bool = False) -> PrivateData[Any]:
        """Guarantee: whether an update reads a unit follows from that unit's own id and past."""
        if not self.folder.previous.exists():
            return data
        units, owners = data.records.units()
        is_new = self.ranks.from_leader(
            lambda: self.account.ledger.new_among(
                self.account.data_set, tag_units(units), released=self.account.is_private
            )
        )
        if not is_new.any():
            raise InputError(
                "private.path: every unit in it has been charged already, so there is nobody to update with"
            )
        if tell and not is_new.all():
            log.info(
                "Left out, as charged before: %s records of %s units.",
                f"{(~is_new[owners]).sum():,}",
                f"{(~is_new).sum():,}",
            )
        return replace(data, records=data.records.select(is_new[owners]), with_charged=data.records)

    @cached_property
    def account(self) -> Account:
        """For the leading rank alone."""
        return Account(self.config, self.folder)

    @cached_property
    def plan(self) -> Plan:
        return plan_of(self.config, **self._settled)

    @cached_property
    def plan_name(self) -> str:
        return plan_name(self.config, **self._settled)

    @property
    def _settled(self) -> dict[str, Any]:
        count = self.task.num_open_columns if may_lack_ranges(self.config) else 0
        ranges = {"needs_ranges": count > 0, "num_columns": count}
        return ranges | ({"weights_share": self.automatic_share} if self.automatic_share else {})

    @cached_property
    def automatic_share(self) -> float | None:
        """What `split.weights: auto` comes to. All ranks must ask for it before the leader alone does."""
        if not self.config.chooses_share:
            return None
        charged = self.ranks.from_leader(lambda: charged_share(self.config, self.account))
        return charged or forecast_share(self.config, self.task)

    @property
    def backbone(self) -> Path:
        return self.folder.release / BACKBONE

    @property
    def model(self) -> Path:
        return self.folder.release / MODEL

    @cached_property
    def split_key(self) -> SecretKey:
        if (seed := self.config.privacy.insecure_seed) is not None:
            return SecretKey.insecure(seed).derive("split")
        return self.ranks.from_leader(lambda: self.account.split_key)

    def partition(self, records: Records[Any], name: Partition) -> Records[Any]:
        return records.select(self.plan.split[name].holds(records.split_ids, self.split_key))

    def read_by(self, query: str, records: Records[Any]) -> Records[Any]:
        """Those of `records` that the plan gives to a mechanism."""
        return self.partition(records, self.plan.query(query).partition)

    def test_records(self, keep: Sequence[str] = ()) -> Records[Any]:
        """The fixed test set, or else the test partition."""
        data = self._of_this_run(self.task.read_private(keep)) if keep else self.private_data
        return self.partition(data.records, "test") if data.fixed_test is None else data.fixed_test

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Note a stage's time and the process's peak memory in private/resources.json, for the report."""
        started = time.monotonic()
        yield
        if self.ranks.leads:
            file = self.folder.private / "resources.json"
            used = {"seconds": round(time.monotonic() - started, 1), "peak_bytes": self.ranks.peak_bytes()}
            write_json(file, (read_json(file) if file.exists() else {"format": 1}) | {stage: used})


@overload
def open_run(
    config: ConfigLike, *, rerun: bool = ..., defaults: Mapping[str, Any] = ...
) -> AbstractContextManager[Run]: ...
@overload
def open_run(
    config: ConfigLike, make: Callable[[Config, RunFolder, Ranks], SomeRun], *, rerun: bool = ...
) -> AbstractContextManager[SomeRun]: ...
@contextmanager
def open_run(
    config: ConfigLike,
    make: Callable[[Config, RunFolder, Ranks], Run] = Run,
    *,
    rerun: bool = False,
    defaults: Mapping[str, Any] = {},
) -> Iterator[Any]:
    """Lock the run's folder, and resolve its config. Opened again from inside, it is the same run, with the
    data that it has read."""
    if not isinstance(config, Config):
        config = load_config(config)
    if (current := _current.get()) is not None and (config is current[0] or config is current[1].config):
        yield current[1]
        return
    run = make(config, RunFolder.of(config), Ranks.join(config.compute))
    with ExitStack() as cleanup:

        def lock() -> None:
            cleanup.callback(run.folder.lock().release)
            migrate_folder(run.config)

        def open_account() -> None:
            run.account = Account(run.config, run.folder)  # It sees the folder as the job found it.

        run.ranks.from_leader(lock)
        if not run.ranks.leads:
            cleanup.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        cleanup.enter_context(torch.random.fork_rng(devices=[]))  # Building a model draws from the host's.
        if run.ranks.from_leader(run.folder.previous.exists):
            run.config = as_update(run.config, run.folder.previous)
        run.resolve(rerun=rerun, defaults=defaults)
        run.ranks.from_leader(open_account)
        cleanup.callback(_current.reset, _current.set((config, run)))
        yield run

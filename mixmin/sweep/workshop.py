"""Training a sweep's candidates with the ordinary stages, each in a run folder of its own."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixmin.config.evaluation import Evaluation
from mixmin.config.schema import Config
from mixmin.data.apart import require_public_apart
from mixmin.data.records import Records
from mixmin.errors import Outdated
from mixmin.finetune import finetune
from mixmin.learn_weights import learn_weights
from mixmin.pretrain import pretrain
from mixmin.privacy.ledger import Charge
from mixmin.privacy.plan import FINETUNE, LEARN_WEIGHTS
from mixmin.runs.account import Account, plan_of
from mixmin.runs.backbone import pretraining_inputs
from mixmin.runs.folder import BACKBONE, MODEL, WEIGHTS, RunFolder, public_cache
from mixmin.runs.inputs import PRIVATE_DATA, PUBLIC_DATA, settings
from mixmin.runs.run import Run, open_run
from mixmin.runs.trial import try_later_stages
from mixmin.runs.upstream import charges_upstream
from mixmin.runs.weights import release_weights
from mixmin.storage import digest
from mixmin.sweep.grid import Candidate
from mixmin.tasks import Context, Task, make_task


@dataclass
class CandidateRun(Run):
    """All candidates decode and encode the private records into one cache."""

    cache: Path = field(kw_only=True)

    @cached_property
    def task(self) -> Task:
        return self.new_task()

    def new_task(self) -> Task:
        return make_task(Context(self.config, self.ranks, public_cache(self.config), self.cache))


@dataclass(frozen=True)
class Entry:
    """A candidate that has been checked, and the folders in which its results are made."""

    candidate: Candidate
    data: dict[str, str]
    model: Config
    weights: Config | None
    """Of the run that learns the weights for all the candidates that share them."""


@dataclass
class Workshop:
    """A folder is named after all that its result depends on, so no result is reused for other inputs."""

    sweep: Run
    kind: type[CandidateRun] = CandidateRun
    charges: dict[Path, list[Charge]] = field(default_factory=dict)
    """Those behind each model that has been trained, by its folder."""
    _lenders: dict[Path, str] = field(default_factory=dict)
    _backbones: dict[str, Path] = field(default_factory=dict)

    def enter(self, candidate: Candidate) -> Entry:
        """Read its data and try its settings, so that a mistake shows before anything is trained."""
        config = candidate.config
        run = self.kind(config, self.sweep.folder, self.sweep.ranks, cache=self._cache)
        require_public_apart(config)
        plan_of(config)
        _ = run.start
        try_later_stages(run)
        data = {PRIVATE_DATA: run.private_data.records.digest(), PUBLIC_DATA: run.task.public.digest}

        def within(kind: str, key: object) -> Config:
            folder = self.sweep.folder.private / "sweep" / f"{kind}-{digest(key, data)[:16]}"
            return config.model_copy(update={"output": folder, "evaluation": Evaluation()})

        weights = within("weights", settings(config, LEARN_WEIGHTS)) if candidate.learns_weights else None
        return Entry(candidate, data, within("model", candidate.inputs), weights)

    def open(self, config: Config) -> AbstractContextManager[Run]:
        return open_run(config, partial(self.kind, cache=self._cache))

    def train(self, entry: Entry, may_repeat: Callable[[Config], bool]) -> None:
        """Run the stages that are not done. One that cannot resume starts anew if its run `may_repeat`."""
        with self.open(entry.model) as run:
            if entry.weights is not None:
                self._borrow_weights(run, entry.weights, may_repeat(entry.weights))
            release_weights(run)
            twin = self._backbones.setdefault(digest(pretraining_inputs(run)), run.folder.release / BACKBONE)
            run.ranks.from_leader(lambda: _copy_if_missing(twin, run.folder))
            pretrain(run.config)
            _attempt(finetune, run.config, may_repeat(entry.model))
            account = Account(run)
            own = account.paid_for(FINETUNE)
            assert own is not None
            self.charges[entry.model.output] = [*charges_upstream(account), own]

    def losses(self, entry: Entry, records: Callable[[Run], Records[Any]]) -> NDArray[np.float64]:
        """Each candidate reads the records for itself, since their size or their tokens may be its own."""
        with self.open(entry.model) as run:
            return run.task.losses(run.task.load(run.folder.release / MODEL), records(run))

    @property
    def _cache(self) -> Path:
        return self.sweep.folder.private / "cache"

    def _borrow_weights(self, run: Run, config: Config, may_repeat: bool) -> None:
        if config.output not in self._lenders:
            with self.open(config) as lender:
                _attempt(learn_weights, config, may_repeat)
                self._lenders[config.output] = Account(lender).run_id
        run.lender = self._lenders[config.output]
        run.ranks.from_leader(lambda: _copy_if_missing(RunFolder.of(config).release / WEIGHTS, run.folder))


def runs_of(entry: Entry) -> dict[str, Config]:
    """For each private stage, the run that pays for it."""
    return ({LEARN_WEIGHTS: entry.weights} if entry.weights else {}) | {FINETUNE: entry.model}


def _attempt(stage: Callable[..., object], config: Config, may_repeat: bool) -> None:
    try:
        stage(config)
    except Outdated:
        if not may_repeat:
            raise
        stage(config, rerun=True)


def _copy_if_missing(source: Path, folder: RunFolder) -> None:
    if source.exists() and not (folder.release / source.name).exists():
        folder.publish(source.name, source)

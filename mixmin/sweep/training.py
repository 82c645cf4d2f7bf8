"""Training a sweep's candidates with the ordinary stages, each in a run folder of its own."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixmin.config.evaluation import Evaluation
from mixmin.config.schema import Config
from mixmin.data.apart import require_public_apart
from mixmin.data.records import Records
from mixmin.migration import candidate_folder
from mixmin.pipeline import finish
from mixmin.privacy.ledger import Charge
from mixmin.privacy.plan import LEARN_WEIGHTS
from mixmin.runs import stages
from mixmin.runs.fingerprint import (
    ANY_ORDER,
    PRIVATE_DATA,
    PUBLIC_DATA,
    Fingerprint,
    of_public,
    of_records,
    settings,
)
from mixmin.runs.folder import WEIGHTS, RunFolder
from mixmin.runs.nested import NestedRun
from mixmin.runs.run import Run, open_run
from mixmin.runs.status import status
from mixmin.runs.trial import try_later_stages
from mixmin.storage import digest
from mixmin.sweep.grid import Candidate


@dataclass(frozen=True)
class Entry:
    """A candidate that has been checked, and the folders in which its results are made."""

    candidate: Candidate
    data: dict[str, str]
    model: Config
    weights: Config | None
    """Of the run that learns the weights for all the candidates that share them."""


@dataclass
class CandidateTrainer:
    """A folder is named after all that its result depends on, so no result is reused for other inputs."""

    sweep: Run
    kind: type[NestedRun] = NestedRun
    charges: dict[Path, list[Charge]] = field(default_factory=dict)
    """Those behind each model that has been trained, by its folder."""
    _backbones: dict[str, Path] = field(default_factory=dict)

    def enter(self, candidate: Candidate) -> Entry:
        """Read its data and try its settings, so that a mistake shows before anything is trained."""
        config = candidate.config
        run = self.kind(config, self.sweep.folder, self.sweep.ranks, cache=self._cache)
        require_public_apart(config)
        _ = run.plan
        try_later_stages(run)
        data = of_records(PRIVATE_DATA, run.private_data.records) | of_public(run.task.public)

        def within(kind: str, key: Fingerprint) -> Config:
            sweep, digests = (
                self.sweep.folder.private / "sweep",
                [data[name + ANY_ORDER] for name in (PRIVATE_DATA, PUBLIC_DATA)],
            )
            found = run.ranks.from_leader(lambda: candidate_folder(sweep, kind, config, key, data))
            folder = found or sweep / f"{kind}-{digest(key, digests)[:16]}"
            return config.model_copy(update={"output": folder, "evaluation": Evaluation()})

        weights = within("weights", settings(config, LEARN_WEIGHTS)) if candidate.learns_weights else None
        return Entry(candidate, data, within("model", candidate.fingerprint), weights)

    def open(self, config: Config) -> AbstractContextManager[NestedRun]:
        return open_run(config, partial(self.kind, cache=self._cache))

    def train(self, entry: Entry, may_rerun: Collection[Path]) -> None:
        """Run the stages that are not done. One that is outdated runs again if its folder `may_rerun`."""
        if entry.weights is not None:
            with self.open(entry.weights):
                finish(entry.weights, stages.WEIGHTS, may_rerun=entry.weights.output in may_rerun)
        with self.open(entry.model) as run:
            if entry.weights is not None:
                run.copy_if_missing(RunFolder.of(entry.weights).release / WEIGHTS)
            run.share_backbone(self._backbones)
            for spec in (stages.BACKBONE, stages.MODEL):
                finish(run.config, spec, may_rerun=run.config.output in may_rerun)
            found = status(run, stages.MODEL)
            assert found.charge is not None
            self.charges[entry.model.output] = [*found.upstream.values(), found.charge]

    def losses(self, entry: Entry, records: Callable[[Run], Records[Any]]) -> NDArray[np.float64]:
        """Each candidate reads the records for itself, since their size or their tokens may be its own."""
        with self.open(entry.model) as run:
            return run.task.losses(run.task.load(run.model), records(run))

    @property
    def _cache(self) -> Path:
        return self.sweep.folder.private / "cache"

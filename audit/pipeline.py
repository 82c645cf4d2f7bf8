"""The game against both private stages together, under the config's own plan and split.

Each canary is the worst case for both: one source alone explains it, and it has a coordinate of its own in
the model. Its id alone decides which stages read it. The data and the model are made up and small, so that
hundreds of runs are affordable.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from audit.attack import Attack
from audit.bounds import Array
from audit.evidence import Finding, RunsOfManyCanaries
from audit.gradient_canaries import GradientCanaries
from audit.learner_runs import UNEXPLAINED, Cast, run_learner
from audit.options import Options
from audit.setting import Setting
from mixmin.data.records import Records
from mixmin.privacy.dp_sgd import UnitExamples
from mixmin.privacy.keys import tag_units
from mixmin.privacy.plan import FINETUNE, LEARN_WEIGHTS
from mixmin.progress import quietly, track
from mixmin.runs.run import Run
from mixmin.runs.training import train_jobs
from mixmin.training.jobs import Finetuning

_CANARIES_OF_A_KIND = 128
_IDS_TRIED = 2**15
_BACKGROUND_UNITS_OF_A_STAGE = 8
_ORDINARY_SOURCES = 4
_PRACTICE_PAIRS = 5


def play(setting: Setting, options: Options) -> list[Finding]:
    stages = list(setting.run.plan.stages)
    ids = setting.new_ids(_IDS_TRIED)
    # The guarantee is for every id under every split key, so the attacker may look for the worst-off ones.
    readers = np.stack([setting.reads(stage, ids) for stage in stages], axis=1)
    kinds = {
        " and ".join(np.array(stages)[pattern]): np.flatnonzero((readers == pattern).all(axis=1))
        for pattern in np.unique(readers[readers.any(axis=1)], axis=0)[::-1]
    }
    chosen = {kind: [ids[index] for index in found[:_CANARIES_OF_A_KIND]] for kind, found in kinds.items()}
    game = _Game(setting, [one for some in chosen.values() for one in some])
    kind_of = np.repeat(list(chosen), [len(some) for some in chosen.values()])

    def coins(purpose: str, runs: int) -> NDArray[np.bool_]:
        return np.stack([setting.coins(len(kind_of), purpose, number) for number in range(runs)])

    # With opposite coins too, practice has every canary on both sides, however few there are of its kind.
    was_in, included = coins("practice", _PRACTICE_PAIRS), coins("counted", options.runs)
    was_in = np.concatenate([was_in, ~was_in])

    def evidence(noisy: bool) -> list[RunsOfManyCanaries]:
        practice = game.runs(was_in, "practice", noisy=noisy)
        counted = game.runs(included, "counted", noisy=noisy)
        found = []
        for own in (kind_of == kind for kind in chosen):
            attack = Attack.balanced(practice[~was_in & own], practice[was_in & own])
            found.append(RunsOfManyCanaries(attack.scores(counted[:, own]), included[:, own]))
        return found

    rows = zip(chosen, evidence(noisy=True), evidence(noisy=False), strict=True)
    return [Finding(f"read by {kind}", "each step", found, control) for kind, found, control in rows]


class _Game:
    def __init__(self, setting: Setting, ids: list[str]) -> None:
        self._setting, self._ids, self._cast = setting, ids, _made_up_cast(setting, ids)
        learns = LEARN_WEIGHTS in setting.run.plan.stages
        self._summed = setting.reads(LEARN_WEIGHTS, self._cast.ids) if learns else None
        self._canaries = GradientCanaries(setting, ids, num_records=1)
        self._model = nn.Linear(_ORDINARY_SOURCES, 1, bias=False, device=setting.run.ranks.device)
        nn.init.zeros_(self._model.weight)
        self._job, self._in_large_batches = _small_job(self._model), _in_large_batches(setting.run)

    def runs(self, coins: NDArray[np.bool_], purpose: str, *, noisy: bool) -> Array:
        """From [runs, canaries] coins to [runs, canaries, features]."""
        features = []
        for number in track(range(len(coins)), "Running both stages"):
            with quietly():
                features.append(self._run(coins[number], purpose, number, noisy=noisy))
        return np.stack(features)

    def _run(self, included: NDArray[np.bool_], *labels: str | int, noisy: bool) -> Array:
        setting, cast, weights, features = self._setting, self._cast, self._cast.prior, []
        if self._summed is not None:
            learned = run_learner(setting, cast, included, *labels, noisy=noisy)
            features.append(learned.step_features(cast, cast.presence(included) & self._summed))
            weights = learned.weights
        # In place of pretraining, which is public but for the weights that it is given.
        self._model.weight.data.copy_(torch.from_numpy(weights[:, :_ORDINARY_SOURCES]))

        read = setting.run.read_by(FINETUNE, cast.records(included))
        first_canary = len(cast.ids) - cast.num_canaries
        self._canaries.start(np.isin(np.arange(cast.num_canaries), read.rows - first_canary))
        background = read.select(read.rows < first_canary)
        budget = setting.budget(FINETUNE, *labels, noisy=noisy)
        train_jobs(
            self._in_large_batches, lambda _: self._job, background, budget, audit=self._canaries.audit
        )
        return np.column_stack([*features, self._canaries.scores])


def _made_up_cast(setting: Setting, canary_ids: list[str]) -> Cast:
    """Every unit has one record, so a record's row is its unit's place."""
    wanted = len(canary_ids) + _BACKGROUND_UNITS_OF_A_STAGE
    background: dict[str, None] = {}
    for stage in setting.run.plan.stages:
        spare = [one for one in setting.ids_in(stage, wanted) if one not in canary_ids]
        background |= dict.fromkeys(spare[:_BACKGROUND_UNITS_OF_A_STAGE])
    num_sources = _ORDINARY_SOURCES + len(canary_ids)
    table = np.full((len(background) + len(canary_ids), 1, 1, num_sources), UNEXPLAINED)
    ordinary = table[: len(background), 0, 0, :_ORDINARY_SOURCES]
    ordinary[:] = -setting.key.generator("background").exponential(size=ordinary.shape)
    np.fill_diagonal(table[len(background) :, 0, 0, _ORDINARY_SOURCES:], 0)
    return Cast(
        [*background, *canary_ids],
        list(table),
        len(canary_ids),
        prior=np.full((1, num_sources), 1 / num_sources),
        likelihood=setting.run.task.likelihood,
    )


def _in_large_batches(run: Run) -> Run:
    compute = run.config.compute.model_copy(update={"physical_batch_size": 4096})
    return replace(run, config=run.config.model_copy(update={"compute": compute}))


def _small_job(model: nn.Linear) -> Finetuning:
    """A logistic model of a record's likelihoods."""

    def examples(records: Records[Any]) -> UnitExamples:
        units, owners = records.units()
        inputs = torch.from_numpy(records.store[records.rows, 0, :_ORDINARY_SOURCES]).exp().float()
        return UnitExamples(tag_units(units), owners, lambda rows, _: {"inputs": inputs[rows]})

    return Finetuning(
        module=model,
        loss=lambda module, batch: nn.functional.softplus(-module(batch["inputs"])[:, 0]),
        learning_rate=0.01,
        head=("weight",),
        examples=examples,
        public={"inputs": torch.eye(_ORDINARY_SOURCES)},
    )

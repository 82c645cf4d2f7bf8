"""The game against `learn_weights`: many runs with a canary, and as many without.

The canaries share the runs. A coin puts each one into each run, so for one canary the others are a
random part of the background, and its runs remain independent.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from audit.attack import Attack
from audit.bounds import Array
from audit.evidence import Finding, IndependentRuns
from audit.learner_runs import UNEXPLAINED, Cast, run_learner
from audit.options import Options
from audit.setting import Setting
from mixmin.data.records import Records
from mixmin.errors import InputError
from mixmin.mixture.positives import Reference
from mixmin.mixture.priors import starting_weights
from mixmin.privacy.plan import LEARN_WEIGHTS
from mixmin.progress import track

NATURAL, LARGEST, WORST_CASE = "natural", "largest gradient", "worst case"
WEIGHTS_ALONE, EACH_STEP = "weights alone", "each step"

_HELD_OUT_UNITS = 200
_CRAFTED_CANDIDATES = 16
_FEWEST_PRACTICE_PAIRS, _MOST_PRACTICE_PAIRS = 20, 5000
_RUNS_THAT_SHOW_DETERMINISM = 3

Presence = NDArray[np.bool_]
"""Whether each canary is in a run."""


@dataclass(frozen=True)
class Scored:
    """Units' log-likelihoods, each [records, outputs, sources], before any is chosen as a canary."""

    background: list[Array]
    held_out: list[Array]
    prior: Array
    num_omitted: int

    @classmethod
    def of(cls, setting: Setting, most: int) -> Scored:
        run = setting.run
        background, others, num_omitted = setting.divide(LEARN_WEIGHTS, most)
        if not len(others):
            raise InputError("no unit is left to be a canary; lower --background")

        def by_unit(records: Records[Any]) -> list[Array]:
            scores, (units, owners) = run.task.score(records), records.units()
            return [scores[owners == unit] for unit in setting.key.generator("order").permutation(len(units))]

        held_out = by_unit(setting.some_units(others, _HELD_OUT_UNITS))
        prior = starting_weights(run.config.mixture, run.task.sources)
        return cls(by_unit(background), held_out, prior, num_omitted)


def play(setting: Setting, options: Options) -> list[Finding]:
    scored = Scored.of(setting, options.background)
    return attack_learner(setting, scored, choose_canaries(setting, scored), options.runs, options.each_step)


def choose_canaries(setting: Setting, scored: Scored) -> dict[str, Array]:
    """By what they would have added to a run without them, which the learner's own functions say."""
    alone = _cast(setting, scored, [])
    run = run_learner(setting, alone, np.zeros(0, dtype=np.bool_), "choice", noisy=True)

    def largest(candidates: list[Array]) -> Array:
        cast = replace(alone, ids=setting.new_ids(len(candidates)), log_likelihoods=candidates)
        squares = sum(np.square(added).sum(axis=(0, 2)) for added in run.contributions(cast))
        return candidates[int(np.argmax(np.round(squares, 6)))]

    # Among units that are all clipped, one with many records would show clipping by the record.
    by_size = sorted(scored.held_out, key=len, reverse=True)
    crafted = (
        _positive_for_all(alone.reference, setting.records_per_canary)
        if alone.reference
        else _explained_by_one_source(run.weights, setting.records_per_canary)
    )
    return {NATURAL: scored.held_out[0], LARGEST: largest(by_size), WORST_CASE: largest(crafted)}


def attack_learner(
    setting: Setting, scored: Scored, canaries: dict[str, Array], runs: int, each_step: bool
) -> list[Finding]:
    game = _Game(setting, _cast(setting, scored, list(canaries.values())), each_step)
    evidence, controls = game.with_noise(runs), game.without_noise(runs)
    rows = [(name, view) for view in (WEIGHTS_ALONE, EACH_STEP)[: 1 + each_step] for name in canaries]
    return [
        Finding(*row, found, control) for row, found, control in zip(rows, evidence, controls, strict=True)
    ]


@dataclass(frozen=True)
class _Game:
    """A row is a canary in a view: first all canaries from the weights alone, then all from each step."""

    setting: Setting
    cast: Cast
    each_step: bool

    def with_noise(self, runs: int) -> list[IndependentRuns]:
        attacks = self._practise(min(max(runs // 8, _FEWEST_PRACTICE_PAIRS), _MOST_PRACTICE_PAIRS))
        coins = self._coins_for(runs)
        scores = np.empty((len(coins), len(attacks)))
        for number in track(range(len(coins)), "Running the learner"):
            measured = self._measure(coins[number], "counted", number, noisy=True)
            scores[number] = [attack.scores(row) for attack, row in zip(attacks, measured, strict=True)]
        return [
            IndependentRuns.of(own[~included][:runs], own[included][:runs])
            for own, included in zip(scores.T, self._by_row(coins), strict=True)
        ]

    def without_noise(self, runs: int) -> list[IndependentRuns]:
        """Each canary is alone here, since the others would be a kind of noise."""
        size = self.cast.num_canaries
        absent = self._repeated(np.zeros(size, dtype=np.bool_), 1 + runs)
        found = {}
        for canary, included in enumerate(np.eye(size, dtype=np.bool_)):
            present = self._repeated(included, 1 + runs)
            for row in range(canary, len(absent[0]), size):
                without, within = (np.stack([run[row] for run in side]) for side in (absent, present))
                attack = Attack.fit(without[:1], within[:1])
                found[row] = IndependentRuns.of(attack.scores(without[1:]), attack.scores(within[1:]))
        return [found[row] for row in sorted(found)]

    def _practise(self, pairs: int) -> list[Attack]:
        """The runs of a pair have the same noise and opposite coins. Counted runs never share noise."""
        coins, measured = [], []
        for number in track(range(pairs), "Practising"):
            first = self.setting.coins(self.cast.num_canaries, "practice", number)
            for included in (first, ~first):
                coins.append(included)
                measured.append(self._measure(included, "practice", number, noisy=True))
        rows = map(np.stack, zip(*measured, strict=True))
        return [
            Attack.fit(features[~included], features[included])
            for features, included in zip(rows, self._by_row(np.stack(coins)), strict=True)
        ]

    def _coins_for(self, runs: int) -> Presence:
        """[runs, canaries]: thrown until every canary has been both in and out often enough."""
        thrown: list[Presence] = []
        times_in = np.zeros(self.cast.num_canaries, dtype=np.int64)
        while min(times_in.min(), len(thrown) - times_in.max()) < runs:
            thrown.append(self.setting.coins(len(times_in), "counted", len(thrown)))
            times_in += thrown[-1]
        return np.stack(thrown)

    def _repeated(self, included: Presence, runs: int) -> list[list[Array]]:
        """Runs without noise. A full batch then gives the same under every key, so a few stand for all."""
        played = []
        for number in range(runs):
            played.append(self._measure(included, "control", number, noisy=False))
            if (
                len(played) == _RUNS_THAT_SHOW_DETERMINISM
                and np.ptp(list(map(np.hstack, played)), axis=0).max() == 0
            ):
                return [played[0]] * runs
        return played

    def _measure(self, included: Presence, *labels: str | int, noisy: bool) -> list[Array]:
        """Each row's features, from one run."""
        cast = self.cast
        run = run_learner(self.setting, cast, included, *labels, noisy=noisy)
        released = run.weights[cast.prior > 0]
        rows = [np.concatenate([released, np.log(released)])] * cast.num_canaries
        return [*rows, *run.step_features(cast, cast.presence(included))] if self.each_step else rows

    def _by_row(self, coins: Presence) -> Presence:
        """From [runs, canaries] to [rows, runs]."""
        return np.tile(coins, 1 + self.each_step).T


def _cast(setting: Setting, scored: Scored, canaries: list[Array]) -> Cast:
    units = [*scored.background, *canaries]
    ids = setting.ids_in(LEARN_WEIGHTS, len(units))
    task = setting.run.task
    return Cast(ids, units, len(canaries), scored.prior, task.likelihood, scored.num_omitted, task.reference)


def _positive_for_all(reference: Reference, num_records: int) -> list[Array]:
    """A unit whose records fill every entry of the sum as far as a value may, which no real record does."""
    shape = reference.statistics(reference.probabilities[:1], np.ones((1, len(reference.labels)), bool)).shape
    return [np.ones((num_records, *shape[1:]))]


def _explained_by_one_source(weights: Array, num_records: int) -> list[Array]:
    """Units that one source alone explains, for each output. The less its weight, the larger the gradient."""
    offered = (weights > 0).sum(axis=1)
    lightest_first = np.argsort(np.where(weights > 0, weights, np.inf), axis=1)
    outputs, candidates = np.arange(len(weights)), []
    for rank in range(min(offered.max(), _CRAFTED_CANDIDATES)):
        record = np.full(weights.shape, UNEXPLAINED)
        record[outputs, lightest_first[outputs, rank % offered]] = 0
        candidates.append(np.repeat(record[None], num_records, axis=0))
    return candidates

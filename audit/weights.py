"""The game against `learn_weights`: many runs with a canary, and as many without."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from audit.arena import Arena
from audit.attack import Attack
from audit.bounds import Array
from audit.evidence import Finding, IndependentRuns
from audit.learner_runs import UNEXPLAINED, Cast, LearnerInput, run_learner
from audit.options import Options
from mixmin.data.records import Records
from mixmin.errors import InputError
from mixmin.mixture.priors import starting_weights
from mixmin.privacy.plan import LEARN_WEIGHTS
from mixmin.progress import track

NATURAL, LARGEST, WORST_CASE = "natural", "largest gradient", "worst case"
WEIGHTS_ALONE, EACH_STEP = "weights alone", "each step"

_HELD_OUT_UNITS = 200
_CRAFTED_CANDIDATES = 16
_FEWEST_PRACTICE_RUNS, _MOST_PRACTICE_RUNS = 30, 1000
_RUNS_THAT_SHOW_DETERMINISM = 5

Views = dict[str, Array]
"""By view, [canaries, features] for one run, or [runs, canaries, features]."""


@dataclass(frozen=True)
class Scored:
    """Units' log-likelihoods, each [records, outputs, sources], before any is chosen as a canary."""

    background: list[Array]
    held_out: list[Array]
    prior: Array
    num_omitted: int

    @classmethod
    def of(cls, arena: Arena, most: int) -> Scored:
        run = arena.run
        background, others, num_omitted = arena.divide(LEARN_WEIGHTS, most)
        if not len(others):
            raise InputError("no unit is left to be a canary; lower --background")

        def by_unit(records: Records[Any]) -> list[Array]:
            scores, (units, owners) = run.task.score(records), records.units()
            return [scores[owners == unit] for unit in arena.key.generator("order").permutation(len(units))]

        held_out = by_unit(arena.some_units(others, _HELD_OUT_UNITS))
        prior = starting_weights(run.config.mixture, run.task.sources)
        return cls(by_unit(background), held_out, prior, num_omitted)


def play(arena: Arena, options: Options) -> list[Finding]:
    scored = Scored.of(arena, options.background)
    return attack_learner(arena, scored, choose_canaries(arena, scored), options.runs, options.each_step)


def choose_canaries(arena: Arena, scored: Scored) -> dict[str, Array]:
    """By what they would have added to a run without them, which the learner's own functions say."""
    alone = _cast(arena, scored, [])
    run = run_learner(arena, LearnerInput.of(arena, alone, np.zeros(0, dtype=np.bool_)), "choice", noisy=True)

    def largest(candidates: list[Array]) -> Array:
        cast = replace(alone, ids=arena.new_ids(len(candidates)), log_likelihoods=candidates)
        squares = sum(np.square(added).sum(axis=(0, 2)) for added in run.contributions(cast))
        return candidates[int(np.argmax(np.round(squares, 6)))]

    # Among units that are all clipped, one with many records would show clipping by the record.
    by_size = sorted(scored.held_out, key=len, reverse=True)
    crafted = _explained_by_one_source(run.weights, arena.records_per_canary)
    return {NATURAL: scored.held_out[0], LARGEST: largest(by_size), WORST_CASE: largest(crafted)}


def attack_learner(
    arena: Arena, scored: Scored, canaries: dict[str, Array], runs: int, each_step: bool
) -> list[Finding]:
    cast = _cast(arena, scored, list(canaries.values()))
    # Side 0 has no canary, and serves all of them. Side i has canary i - 1.
    sides = np.eye(len(canaries) + 1, dtype=np.bool_)[:, 1:]
    inputs = [LearnerInput.of(arena, cast, included) for included in sides]
    practice_runs = min(max(runs // 10, _FEWEST_PRACTICE_RUNS), _MOST_PRACTICE_RUNS)

    def measure(side: int, *labels: str | int, noisy: bool) -> Views:
        run = run_learner(arena, inputs[side], *labels, noisy=noisy)
        released = run.weights[cast.prior > 0]
        features = np.concatenate([released, np.log(released)])
        views = {WEIGHTS_ALONE: np.broadcast_to(features, (len(canaries), len(features)))}
        return views | ({EACH_STEP: run.step_features(cast, cast.presence(sides[side]))} if each_step else {})

    def repeat(count: int, labels: Callable[[int], tuple[str | int, ...]], noisy: bool) -> list[Views]:
        played: list[list[Views]] = []
        for number in track(range(count), "Running the learner"):
            played.append([measure(side, *labels(side), number, noisy=noisy) for side in range(len(sides))])
            # A full batch without noise gives the same under every key, so there is no need to go on.
            if not noisy and len(played) == _RUNS_THAT_SHOW_DETERMINISM and _are_equal(played):
                played = [played[0]] * count
                break
        return [
            {view: np.stack([run[view] for run in side]) for view in side[0]}
            for side in zip(*played, strict=True)
        ]

    def evidence(noisy: bool) -> dict[tuple[str, str], IndependentRuns]:
        # Practice runs share their keys between the sides. Counted runs never do.
        practice = repeat(practice_runs, lambda _: ("practice",), noisy)
        counted = repeat(runs, lambda side: ("counted", side), noisy)
        found = {}
        for view in practice[0]:
            for index, name in enumerate(canaries):
                attack = Attack.fit(*(practice[side][view][:, index] for side in (0, index + 1)))
                scores = (attack.scores(counted[side][view][:, index]) for side in (0, index + 1))
                found[name, view] = IndependentRuns.of(*scores)
        return found

    controls = evidence(noisy=False)
    return [Finding(*row, found, controls[row]) for row, found in evidence(noisy=True).items()]


def _are_equal(played: list[list[Views]]) -> bool:
    pairs = (pair for later in played[1:] for pair in zip(played[0], later, strict=True))
    return all(np.array_equal(first[view], other[view]) for first, other in pairs for view in first)


def _cast(arena: Arena, scored: Scored, canaries: list[Array]) -> Cast:
    units = [*scored.background, *canaries]
    ids = arena.ids_in(LEARN_WEIGHTS, len(units))
    return Cast(ids, units, len(canaries), scored.prior, arena.run.task.likelihood, scored.num_omitted)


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

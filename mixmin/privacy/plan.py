"""How one run shares its (ε, δ) among its mechanisms. A plan is made from public values alone."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from mixmin.privacy.accounting import COUNT_SHARE, budget_mu, calibrate, epsilon_spent, full_batch
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.split import FIXED_TEST, Interval, Partition, Split

Composition = Literal["parallel", "sequential"]

LEARN_WEIGHTS, FINETUNE = "learn_weights", "finetune"
REFIT, TEST_METRICS = "refit_head", "test_metrics"
SELECT, RANGES = "select", "column_ranges"
COUNT = {LEARN_WEIGHTS: "count_weights", FINETUNE: "count_finetune"}
"""A stage counts its own units, so that under parallel composition no mechanism reads both partitions."""
_SHARE_OF_ONE_COLUMN, _MOST_FOR_COLUMNS = 0.03, 0.2
"""Of finetuning's μ². It grows as the root of their number."""
_FAILURE = 1e-6
"""Of δ, for the threshold on a category."""


@dataclass(frozen=True)
class Query:
    """A mechanism and the units that it reads."""

    name: str
    partition: Partition
    interval: Interval
    mechanism: GaussianMechanism


@dataclass(frozen=True)
class Plan:
    """A run's queries by stage, which together cost each unit at most (ε, δ).

    The weight learner stands here as one full-batch step. It may cut that into any number of steps of the
    same total μ, even in the light of the noisy count, because Gaussian DP composes adaptively.
    """

    split: Split
    stages: dict[str, tuple[Query, ...]]

    @property
    def queries(self) -> list[Query]:
        return [query for queries in self.stages.values() for query in queries]

    def query(self, name: str) -> Query:
        return next(query for query in self.queries if query.name == name)

    def after(self, stage: str) -> list[Query]:
        later = list(self.stages)[list(self.stages).index(stage) + 1 :]
        return [query for name in later for query in self.stages[name]]


def plan_run(
    *,
    epsilon: float,
    delta: float,
    composition: Composition,
    weights_share: float,
    validation_share: float,
    test_share: float,
    needs_count: bool,
    sample_rate: float,
    steps: int,
    refit: tuple[float, int] | None = None,
    needs_ranges: bool = False,
    num_columns: int = 1,
) -> Plan:
    """Calibrate all of a run's mechanisms together.

    `weights_share` is 0 when the mixture is not learned. `refit` is the share of finetuning's μ² and the
    number of full-batch steps with which the head is refitted at the end. `needs_ranges` adds the step that
    finds what `num_columns` columns hold.
    """
    disjoint = composition == "parallel" and weights_share > 0
    split = Split(weights_share if disjoint else 0.0, validation_share, test_share)
    if epsilon == 0:
        return Plan(split, {FINETUNE: ()})
    mu = budget_mu(epsilon, delta)

    def one_step(name: str, partition: Partition, share: float) -> Query:
        return Query(name, partition, split[partition], full_batch(mu * math.sqrt(share), 1))

    def count(stage: str, partition: Partition, share: float) -> tuple[Query, ...]:
        return (one_step(COUNT[stage], partition, share * COUNT_SHARE),) if needs_count else ()

    stages: dict[str, tuple[Query, ...]] = {}
    partition: Partition
    if weights_share > 0:
        partition, share = ("weights", 1.0) if disjoint else ("train", weights_share)
        learner = one_step(LEARN_WEIGHTS, partition, share * (1 - COUNT_SHARE * needs_count))
        stages[LEARN_WEIGHTS] = (*count(LEARN_WEIGHTS, partition, share), learner)

    partition, share = ("finetune", 1.0) if disjoint else ("train", 1 - weights_share)
    counted = count(FINETUNE, partition, share)
    of_columns = min(_SHARE_OF_ONE_COLUMN * math.sqrt(num_columns), _MOST_FOR_COLUMNS) * needs_ranges
    if needs_ranges:
        own = one_step(RANGES, partition, share * of_columns)
        counted += (replace(own, mechanism=replace(own.mechanism, failure=_FAILURE * delta)),)
    refitting: tuple[Query, ...] = ()
    if refit is not None:
        refit_mu = mu * math.sqrt(share * (1 - COUNT_SHARE * needs_count - of_columns) * refit[0])
        refitting = (Query(REFIT, partition, split[partition], full_batch(refit_mu, refit[1])),)
    alongside = (*(() if disjoint else stages.get(LEARN_WEIGHTS, ())), *counted, *refitting)
    mechanism = calibrate(epsilon, delta, sample_rate, steps, tuple(query.mechanism for query in alongside))
    stages[FINETUNE] = (*counted, Query(FINETUNE, partition, split[partition], mechanism), *refitting)
    return Plan(split, stages)


def with_test_metrics(plan: Plan, epsilon: float, delta: float) -> Plan:
    """Add the release of metrics. No other stage reads the test units, so it has their whole budget."""
    interval = plan.split["test"] if plan.split.test else FIXED_TEST
    query = Query(TEST_METRICS, "test", interval, full_batch(budget_mu(epsilon, delta), 1))
    return Plan(plan.split, plan.stages | {TEST_METRICS: (query,)})


def worst_case_positions(queries: Iterable[Query]) -> list[float]:
    """The hash values to try in search of the worst-off unit: a set of queries grows only where one
    starts."""
    return sorted({query.interval.low for query in queries})


def worst_case_mechanisms(queries: Sequence[Query]) -> list[tuple[GaussianMechanism, ...]]:
    """The mechanisms that read a unit, for each unit that may be the worst off."""
    return [
        tuple(query.mechanism for query in queries if position in query.interval)
        for position in worst_case_positions(queries)
    ]


def run_epsilon(queries: Sequence[Query], delta: float) -> float:
    """The ε of one run's queries for the worst-off unit: disjoint intervals cost their maximum."""
    return max((epsilon_spent(group, delta) for group in worst_case_mechanisms(queries)), default=0.0)

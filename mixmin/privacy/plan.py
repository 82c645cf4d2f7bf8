"""How one run shares its (ε, δ) among its mechanisms. A plan is made from public values alone."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from mixmin.privacy.accounting import COUNT_SHARE, budget_mu, calibrate, epsilon_spent, full_batch
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.split import Interval, Partition, Split

Composition = Literal["parallel", "sequential"]

COUNT, LEARN_WEIGHTS, FINETUNE = "count", "learn_weights", "finetune"


@dataclass(frozen=True)
class Query:
    """A mechanism and the units that it reads."""

    name: str
    partition: Partition
    interval: Interval
    mechanism: GaussianMechanism


@dataclass(frozen=True)
class Plan:
    """A run's queries, which together cost each unit at most (ε, δ).

    The weight learner stands here as one full-batch step. It may cut that into any number of steps of the
    same total μ, even in the light of the noisy count, because Gaussian DP composes adaptively.
    """

    split: Split
    queries: dict[str, Query]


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
) -> Plan:
    """Calibrate all of a run's mechanisms together. `weights_share` is 0 when the mixture is not learned."""
    disjoint = composition == "parallel" and weights_share > 0
    split = Split(weights_share if disjoint else 0.0, validation_share, test_share)
    mu = budget_mu(epsilon, delta)
    queries: dict[str, Query] = {}

    def add(name: str, partition: Partition, mechanism: GaussianMechanism) -> None:
        queries[name] = Query(name, partition, split[partition], mechanism)

    count_share = COUNT_SHARE if needs_count else 0.0
    if needs_count:
        add(COUNT, "all", full_batch(mu * math.sqrt(count_share), 1))
    if weights_share > 0:
        share = (1 - count_share) * (1.0 if disjoint else weights_share)
        add(LEARN_WEIGHTS, "weights" if disjoint else "train", full_batch(mu * math.sqrt(share), 1))
    partition: Partition = "finetune" if disjoint else "train"
    alongside = tuple(query.mechanism for query in queries.values() if split[partition].low in query.interval)
    add(FINETUNE, partition, calibrate(epsilon, delta, sample_rate, steps, alongside))
    return Plan(split, queries)


def worst_case_positions(queries: Iterable[Query]) -> list[float]:
    """The hash values to try in search of the worst-off unit: a set of queries grows only where one starts."""
    return sorted({query.interval.low for query in queries})


def run_epsilon(queries: Sequence[Query], delta: float) -> float:
    """The ε of one run's queries for the worst-off unit: disjoint intervals cost their maximum."""
    return max(
        (
            epsilon_spent((query.mechanism for query in queries if position in query.interval), delta)
            for position in worst_case_positions(queries)
        ),
        default=0.0,
    )

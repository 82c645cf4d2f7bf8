"""The total ε of all runs on a data set, when later runs are chosen in the light of earlier ones.

Tight accountants assume that every mechanism was fixed beforehand, which holds inside a run and not across
runs. The μ² of Gaussian DP add up in either case, also for each unit by itself (Smith and Thakurta, 2022;
Koskela, Tobaben and Honkela, 2023). So for any limit that is fixed beforehand, all that is released while the
total is within it is private with that limit. Full batches are exactly Gaussian. A sampled mechanism counts
as the least μ that covers it but for a sliver of δ.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtr

from mixmin.privacy.accounting import (
    epsilon_spent,
    gaussian_epsilon,
    renyi_delta,
    renyi_divergence,
    renyi_epsilon,
)
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.plan import Query, worst_case_positions
from mixmin.privacy.pld import MAX_LOSS, loss_distributions
from mixmin.privacy.split import FIXED_TEST

SHARE_FOR_TAILS = SHARE_FOR_FAILURES = 1e-3
"""Of δ. They are set aside always, since whether a later run samples, or has a threshold, is chosen
afterwards too."""
_POINTS, _HALVINGS = 4000, 30


@dataclass(frozen=True)
class Spending:
    """One charge. Its queries were fixed together with the others of its plan."""

    plan: str
    queries: Sequence[Query]
    planned: Sequence[Query] = ()
    """Of its run's later stages."""
    cohort: str = ""
    """Names the update whose new units alone it read. Without one, it may have read anybody."""
    number: float = math.inf
    known_since: float = math.inf
    """The number of the last charge when the ledger learned which units this one read."""


class Spent(NamedTuple):
    epsilon: float
    mu: float
    """What further runs add their μ² to."""
    is_exact: bool
    """Whether all mechanisms are full batches, so that `mu` describes them exactly, but for their
    chance of failure."""


def total_spent(charges: Sequence[Spending], delta: float, *, with_planned: bool = False) -> Spent:
    """By the worst-off unit. It follows from the rules by which runs chose their units, and from no id.

    A unit's first plan gets the tight bound for as long as it is the only one. Whoever has seen part of it
    could either finish it or turn to another, and two rules that each hold do not cover the choice between
    them. So under a cap, what is planned of the first plan counts towards the sum of μ², which covers both.
    """
    found = [Spent(0.0, 0.0, True)]
    for history in _histories(charges):
        for position in worst_case_positions(query for charge in history for query in charge.queries):
            found.append(_of_one_unit(history, position, delta, with_planned))
    epsilons, mus, exact = zip(*found, strict=True)
    return Spent(max(epsilons), max(mus), all(exact))


def _histories(charges: Sequence[Spending]) -> Iterator[list[Spending]]:
    """The charges that one unit can meet. An update leaves out the units of all other updates, and those that
    the ledger knew to have been read when it began."""
    yield [charge for charge in charges if not charge.cohort]
    for cohort in {charge.cohort for charge in charges} - {""}:
        began = min(charge.number for charge in charges if charge.cohort == cohort)
        yield [one for one in charges if one.cohort == cohort or not (one.cohort or one.known_since < began)]


def _of_one_unit(history: Sequence[Spending], position: float, delta: float, with_planned: bool) -> Spent:
    seen = [
        (charge.plan, query)
        for charge in history
        for query in charge.queries
        if position in query.interval or query.interval == FIXED_TEST
    ]
    mechanisms, names = [query.mechanism for _, query in seen], {(plan, query.name) for plan, query in seen}
    # Metrics on a fixed test set may be asked for afterwards, so they are a plan of their own.
    plans = {(plan, query.interval == FIXED_TEST) for plan, query in seen}
    to_come = {
        query.name: query.mechanism
        for charge in history
        for query in charge.planned
        if with_planned
        and charge.plan == seen[0][0]
        and position in query.interval
        and (charge.plan, query.name) not in names
    }
    slivers = (SHARE_FOR_TAILS * delta / (number * (number + 1)) for number in count(1))
    mus = (
        covering_mu(one, 0.0 if one.sample_rate == 1 else next(slivers))
        for one in [*mechanisms, *to_come.values()]
    )
    mu, is_first = math.hypot(*mus), len(plans) == 1 and len(names) == len(seen)
    if sum(one.failure for one in [*mechanisms, *to_come.values()]) > SHARE_FOR_FAILURES * delta:
        mu = math.inf
    left = (1 - SHARE_FOR_TAILS - SHARE_FOR_FAILURES) * delta
    epsilon = epsilon_spent(mechanisms, delta) if is_first else gaussian_epsilon(mu, left)
    return Spent(epsilon, mu, all(one.sample_rate == 1 for one in mechanisms))


@lru_cache(maxsize=1024)
def covering_mu(mechanism: GaussianMechanism, sliver: float) -> float:
    """A μ whose privacy profile, with `sliver` more of δ, is nowhere below the mechanism's.

    The mechanism can then be simulated from a Gaussian one and a leak of that probability (Dong, Roth and Su,
    2022), whose probabilities add up over runs.
    """
    high = math.sqrt(mechanism.steps) / mechanism.noise_multiplier if mechanism.noise_multiplier else math.inf
    if mechanism.sample_rate == 1 or high == math.inf:
        return high
    both = loss_distributions([mechanism])
    end, divergence = max(one.epsilon(sliver) for one in both), None
    if not end < MAX_LOSS:  # The distribution's grid does not reach so far into the tail.
        end = float(renyi_epsilon(divergence := renyi_divergence([mechanism]), sliver).min())
    # Profiles fall, so each interval of ε is covered if the Gaussian's end is above the mechanism's start.
    epsilons = np.linspace(0, end, _POINTS + 1)
    deltas = np.max([one.delta(epsilons[:-1]) for one in both], axis=0)
    deltas = deltas if divergence is None else np.minimum(deltas, renyi_delta(divergence, epsilons[:-1]))
    needed = (deltas - sliver) / (1 - sliver)
    low, ends = 0.0, epsilons[1:]
    for _ in range(_HALVINGS):
        mu = (low + high) / 2
        profile = ndtr(mu / 2 - ends / mu) - np.exp(ends + log_ndtr(-mu / 2 - ends / mu))
        low, high = (low, mu) if (profile >= needed).all() else (mu, high)
    return high

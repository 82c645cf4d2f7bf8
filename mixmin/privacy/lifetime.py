"""The total ε of all runs on a data set, when later runs are chosen in the light of earlier ones.

Tight accountants assume that every mechanism was fixed beforehand, which holds inside a run and not across
runs. Rényi DP at one order, fixed before any result is seen, adds up in either case (Feldman and Zrnic,
2021), so a cap on that sum is a valid privacy filter.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mixmin.privacy.accounting import RDP_ORDERS, epsilon_spent, renyi_divergence, renyi_epsilon
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.plan import Query, worst_case_mechanisms, worst_case_positions
from mixmin.privacy.split import FIXED_TEST

_EXPECTED_RUNS = 4
_SHARES_OF_DELTA = (0.8, 0.04, 0.04, 0.04, 0.04, 0.04)

Named = tuple[str, Query]
"""A query, after the name of its plan."""


def choose_order(first_run: Sequence[Query], lifetime_epsilon: float | None, delta: float) -> float:
    """The order that suits runs like the first: the most of them under the cap, or else a handful."""
    divergence = np.max([renyi_divergence(group) for group in worst_case_mechanisms(first_run)], axis=0)
    runs = float(_EXPECTED_RUNS)
    if lifetime_epsilon is not None and math.isfinite(lifetime_epsilon):
        room = lifetime_epsilon - renyi_epsilon(np.zeros_like(divergence), delta)
        runs = max(2.0, float(np.max(room / divergence)))
    return float(RDP_ORDERS[int(np.argmin(renyi_epsilon(runs * divergence, delta)))])


def total_epsilon(
    charges: Sequence[Named], order: float, delta: float, planned: Sequence[Named] = ()
) -> float:
    """The ε of the worst-off unit. A plan's queries were fixed together.

    A unit's first plan gets the tight bound for as long as it is the only one. Whoever has seen part of it
    could either finish it or turn to another, and two rules that each hold do not cover the choice between
    them. So under a cap, what is `planned` of the first plan counts towards the Rényi sum, which covers both.
    """
    total = 0.0
    for position in worst_case_positions(query for _, query in charges):
        seen = [
            (plan, query)
            for plan, query in charges
            if position in query.interval or query.interval == FIXED_TEST
        ]
        mechanisms = [query.mechanism for _, query in seen]
        names = {(plan, query.name) for plan, query in seen}
        # Metrics on a fixed test set may be asked for afterwards, so they are a plan of their own.
        plans = {(plan, query.interval == FIXED_TEST) for plan, query in seen}
        if len(plans) == 1 and len(names) == len(seen):
            epsilon = epsilon_spent(mechanisms, delta)
        else:
            mechanisms += {
                query.name: query.mechanism
                for plan, query in planned
                if plan == seen[0][0] and position in query.interval and (plan, query.name) not in names
            }.values()
            epsilon = _adaptive_epsilon(mechanisms, order, delta)
        total = max(total, epsilon)
    return total


def _adaptive_epsilon(mechanisms: Sequence[GaussianMechanism], order: float, delta: float) -> float:
    """The best of a few orders. Each has its own share of δ, which pays for choosing among them afterwards.

    The lower ones serve when later runs are far larger than the first, which the order was chosen for.
    """
    orders = tuple(1 + (order - 1) / 2**halvings for halvings in range(len(_SHARES_OF_DELTA)))
    return min(
        float(renyi_epsilon(renyi_divergence(mechanisms, (own,)), share * delta, (own,))[0])
        for own, share in zip(orders, _SHARES_OF_DELTA, strict=True)
    )

"""What the best possible membership attack on a run can do (Dong, Roth and Su, 2022)."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import overload

import numpy as np
from numpy.typing import NDArray

from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.plan import Query, worst_case_mechanisms
from mixmin.privacy.pld import MAX_LOSS, loss_distributions


@dataclass(frozen=True, eq=False)
class TradeOff:
    """A privacy profile from ε = 0 on, read as a limit on attacks.

    Guarantee: no test of whether a unit was in the data does better, even if it knows all the other units.
    """

    epsilons: NDArray[np.float64]
    deltas: NDArray[np.float64]

    @property
    def accuracy(self) -> float:
        """How often the attack is right, at even odds."""
        return float(1 + self.deltas[0]) / 2

    @overload
    def tpr(self, fpr: float) -> float: ...
    @overload
    def tpr(self, fpr: Sequence[float] | NDArray[np.float64]) -> NDArray[np.float64]: ...
    def tpr(self, fpr: float | Sequence[float] | NDArray[np.float64]) -> float | NDArray[np.float64]:
        """The share of members that it finds when it accuses the share `fpr` of outsiders."""
        rates, odds = np.asarray(fpr, dtype=np.float64), np.exp(self.epsilons)
        if not np.all((rates >= 0) & (rates <= 1)):
            raise ValueError(f"a false positive rate is between 0 and 1, not {fpr}")
        found = [
            min(1.0, np.min(self.deltas + odds * rate), 1 - np.max((1 - self.deltas - rate) / odds))
            for rate in rates.flat
        ]
        return np.reshape(found, rates.shape) if rates.ndim else float(found[0])


def trade_off(queries: Sequence[Query], starts: Sequence[tuple[float, float]] = ()) -> TradeOff:
    """The curve of one run's worst-off unit. `starts` are the (ε, δ) of earlier runs on the same data."""
    return worst_trade_off(worst_case_mechanisms(queries), starts)


def worst_trade_off(
    groups: Iterable[Iterable[GaussianMechanism]], starts: Sequence[tuple[float, float]] = ()
) -> TradeOff:
    """The curve of a unit that takes part in `starts` and in the mechanisms of any one of `groups`."""
    return _trade_off(frozenset(map(tuple, groups)), tuple((epsilon, delta) for epsilon, delta in starts))


@lru_cache(maxsize=64)
def _trade_off(
    groups: frozenset[tuple[GaussianMechanism, ...]], starts: tuple[tuple[float, float], ...]
) -> TradeOff:
    distributions = [one for group in groups or [()] for one in loss_distributions(group, starts)]
    # The profile bends only at these.
    bends = np.concatenate([[0], *(one.losses[one.masses > 0] for one in distributions)])
    epsilons = np.unique(np.clip(bends, 0, MAX_LOSS))
    failure = max((sum(one.failure for one in group) for group in groups), default=0.0)
    deltas = np.max([one.delta(epsilons) for one in distributions], axis=0)
    return TradeOff(epsilons, np.minimum(deltas + failure, 1) if failure else deltas)

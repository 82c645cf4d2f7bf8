"""What a run claims, as the fewest errors that any attack can make."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from audit.bounds import Array
from mixmin.privacy.accounting import epsilon_spent
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.trade_off import TradeOff, worst_trade_off


@dataclass(frozen=True)
class Claim:
    """A unit takes part in one of the `alternatives` at most, and the run is (ε, δ)-DP."""

    epsilon: float
    delta: float
    alternatives: Sequence[Sequence[GaussianMechanism]]

    @property
    def is_gaussian(self) -> bool:
        return all(one.sample_rate == 1 for mechanisms in self.alternatives for one in mechanisms)

    def accounted_epsilon(self, delta: float) -> float:
        return max(epsilon_spent(mechanisms, delta) for mechanisms in self.alternatives)

    def curve(self, false_positive: ArrayLike) -> Array:
        """The least false-negative rate at each false-positive rate, and the other way round.

        It is the curve that a release states, held to the claimed (ε, δ) as well.
        """
        rates, odds = (
            np.clip(np.asarray(false_positive, dtype=np.float64), 0, 1),
            math.exp(min(self.epsilon, 700)),
        )
        claimed = np.maximum(1 - self.delta - odds * rates, (1 - self.delta - rates) / odds)
        return np.asarray(np.maximum(1 - self._trade_off.tpr(rates), claimed))

    @cached_property
    def _trade_off(self) -> TradeOff:
        return worst_trade_off(self.alternatives)

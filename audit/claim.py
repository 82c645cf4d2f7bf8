"""What a run claims, as the fewest errors that any attack can make."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from audit.bounds import Array
from mixmin.privacy.accounting import budget_mu, epsilon_spent, gaussian_delta
from mixmin.privacy.mechanism import GaussianMechanism

# With subsampling, each point is a call of the numerical accountant.
_POINTS_IF_SAMPLED, _POINTS_IF_EXACT = 12, 64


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

        Each (ε, δ) that the accountant grants rules out what lies below two lines. With finitely many of
        them the curve lies a little below the exact one, so a test against it stays valid.
        """
        slopes, intercepts = self._lines
        return np.asarray((intercepts - slopes * np.asarray(false_positive)[..., None]).max(axis=-1).clip(0))

    @cached_property
    def _lines(self) -> tuple[Array, Array]:
        accounted = self.accounted_epsilon(self.delta)
        mu = budget_mu(accounted, self.delta)
        # Spaced to touch a Gaussian curve evenly, and most closely in the middle, where attacks are counted.
        spread = np.linspace(0, 1, _POINTS_IF_EXACT if self.is_gaussian else _POINTS_IF_SAMPLED) ** 1.5
        deltas = [min(gaussian_delta(mu, accounted * share), 0.999) for share in spread]
        growth = np.exp(np.minimum([self.epsilon, *map(self.accounted_epsilon, deltas)], 700))
        room = 1 - np.array([self.delta, *deltas])
        return np.concatenate([growth, 1 / growth]), np.concatenate([room, room / growth])

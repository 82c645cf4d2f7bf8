"""The step where each source is a token, and a record's likelihood under it is how often it holds that token.

The best mixture of such sources is the tokens' frequencies. At uniform weights a record's responsibilities
are just its own frequencies, so one step measures them, and a second would only ask again.
"""

from __future__ import annotations

import numpy as np

from mixmin.mixture.scores import Array
from mixmin.mixture.shrinkage import expected_masses
from mixmin.mixture.simplex import normalise


class TokenRule:
    """Measures each frequency over the root of its prior, or common tokens would take the whole norm."""

    centre = 0.0

    def __init__(self, prior: Array, noise_level: float, steps: int) -> None:
        self._offered, self._noise = prior > 0, noise_level
        self._root, self._steps, self._pooled = np.sqrt(prior), steps, np.zeros_like(prior)
        self.weights = normalise(self._offered.astype(np.float64), self._offered)
        # Frequencies over this root have a norm of at least 1, so every unit uses all of the clip norm.
        self.scale = np.divide(self.weights, self._root, out=np.zeros_like(prior), where=self._offered)

    @staticmethod
    def num_steps(noise_level: float, num_outputs: int, num_sources: int) -> int:
        return 1

    def update(self, step: int, noisy_mean: Array) -> None:
        self._pooled += noisy_mean / self._steps

    def result(self) -> Array:
        total = max(float(self._pooled.sum()), 1.0)
        masses = expected_masses(
            self._pooled / total, self._noise / total, normalise(self._root, self._offered)
        )
        return normalise(masses * self._root, self._offered)

"""As published: 100 exponentiated steps of size 1 (Thudi et al., 2025), on gradients clipped at 1."""

from __future__ import annotations

import numpy as np

from mixmin.mixture.scores import Array
from mixmin.mixture.simplex import exponentiate, logarithm

_STEPS = 100


class PublishedRule:
    """Follows the raw gradient L / (L·w), whatever the noise.

    That gradient's norm is never below 1, so clipping leaves a bias that more data does not remove.
    """

    centre = 0.0

    def __init__(self, prior: Array, noise_level: float, steps: int) -> None:
        self.weights = prior
        self.scale = np.ones_like(prior)
        self._log_weights = logarithm(prior)

    @staticmethod
    def num_steps(noise_level: float, num_outputs: int, num_sources: int) -> int:
        return _STEPS

    def update(self, step: int, noisy_mean: Array) -> None:
        self._log_weights += noisy_mean
        self.weights = exponentiate(self._log_weights)

    def result(self) -> Array:
        return self.weights

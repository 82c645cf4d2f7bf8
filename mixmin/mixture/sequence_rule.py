"""The step for texts: expectation-maximisation on noisy responsibilities.

One source explains almost all of a text, so the responsibilities w · L / (L·w) hardly depend on the weights,
and every step measures nearly the same thing. The steps are therefore pooled, and the domain is denoised.
`noise_level` is 1 / (μ · num_units): the noise on a mean over units and steps, for a clip norm of 1.
The constants were fitted on other problems and seeds than those of `python -m experiments learner`.
"""

from __future__ import annotations

import math

import numpy as np

from mixmin.mixture.scores import Array
from mixmin.mixture.shrinkage import expected_masses
from mixmin.mixture.simplex import normalise

_MIN_STEPS, _MAX_STEPS = 3, 100


class SequenceRule:
    """Sets the weights to the mean responsibilities: a gradient step, preconditioned by the weights."""

    centre = 0.0

    def __init__(self, prior: Array, noise_level: float, steps: int) -> None:
        self._prior = self.weights = prior
        self._offered = prior > 0
        self._threshold = _clip_threshold(noise_level, len(prior), self._offered.sum() / len(prior))
        self._step_noise = noise_level * math.sqrt(steps) * self._threshold
        # Late steps, taken at better weights, count most; the more so, the less noise there is to average.
        self._step_weights = np.linspace(1 / steps, 1, steps) ** (steps / 12)
        self._pooled = np.zeros_like(prior)
        self.scale = self.weights / self._threshold

    @staticmethod
    def num_steps(noise_level: float, num_outputs: int, num_sources: int) -> int:
        """More steps converge further, but each is taken at weights that are noisier."""
        noise_norm = noise_level * math.sqrt(num_outputs * num_sources)
        return round(min(max(0.8 * math.pow(noise_norm, -2 / 3), _MIN_STEPS), _MAX_STEPS))

    def update(self, step: int, noisy_mean: Array) -> None:
        self._pooled += self._step_weights[step] * self._threshold * noisy_mean
        step_weights = self._step_weights[: step + 1]
        noise = self._step_noise * float(np.linalg.norm(step_weights / step_weights.sum()))
        masses = expected_masses(self._pooled / step_weights.sum(), noise, self._prior)
        self.weights = normalise(masses, self._offered)
        self.scale = self.weights / self._threshold

    def result(self) -> Array:
        return self.weights


def _clip_threshold(noise_level: float, num_outputs: int, num_sources: float) -> float:
    """A text's responsibilities have a norm of at most 1, and a unit whose texts differ has less.

    Clipping below 1 makes such units count more, which pays while the noise is large and the sources many.
    """
    per_output = 0.15 * math.pow(noise_level, -0.25) * math.pow(num_sources, -0.1)
    return math.sqrt(num_outputs) * min(max(per_output, 0.2), 1)

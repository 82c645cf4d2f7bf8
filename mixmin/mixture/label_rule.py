"""The step for labels: exponentiated gradient with momentum, as far from the prior as the evidence allows.

`noise_level` is 1 / (μ · num_units): the noise on a mean over units and steps, for a clip norm of 1.
The constants were fitted on other problems and seeds than those of `python -m experiments learner`.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from mixmin.mixture.scores import Array
from mixmin.mixture.simplex import exponentiate, logarithm, normalise

_MOMENTUM = 0.5
# The loss has a curvature of at most 1 in the log-weights, so steps below 2 (1 + momentum) / (1 - momentum)
# are stable. This one still is when there are twice as many units as expected.
_MAX_STEP_SIZE = 2.0
_MAX_VELOCITY = 1.0
_MIN_STEPS, _MAX_STEPS = 8, 100
_AVERAGED_SHARE = 0.15
# Near the optimum a few large gradients balance many small ones, so clipping costs more late than early.
_THRESHOLD_GROWTH = 1.5
_MARGIN_IN_DEVIATIONS = 1.5


class LabelRule:
    """Follows the centred gradient L / (L·w) - 1, which is 0 for a record that prefers no source."""

    centre = 1.0

    def __init__(self, prior: Array, noise_level: float, steps: int) -> None:
        self.weights = prior
        self._log_prior, self._offered = logarithm(prior), prior > 0
        self._num_offered = self._offered.sum(axis=1, keepdims=True)
        shape = len(prior), float(self._num_offered.mean())
        growth = _THRESHOLD_GROWTH ** np.linspace(-0.5, 0.5, steps + 1)
        self._thresholds = _clip_threshold(noise_level, *shape) * growth
        self._step_size = _total_step_size(noise_level, *shape) / steps
        self._first_averaged = int(steps * (1 - _AVERAGED_SHARE))
        self._shrinkage = _JamesStein(self._offered, step_noise=noise_level * math.sqrt(steps))
        self._velocity, self._moved, self._averaged = np.zeros((3, *prior.shape))
        self._set_scale(0)

    @staticmethod
    def num_steps(noise_level: float, num_outputs: int, num_sources: int) -> int:
        """Enough stable steps to go as far as the noise allows. More would cost time, but no accuracy."""
        shape = num_outputs, num_sources
        needed = _total_step_size(noise_level, *shape) / _clip_threshold(noise_level, *shape) / _MAX_STEP_SIZE
        return round(min(max(1.25 * needed, _MIN_STEPS), _MAX_STEPS))

    def update(self, step: int, noisy_mean: Array) -> None:
        gradient = np.divide(noisy_mean, self.scale, out=np.zeros_like(noisy_mean), where=self._offered)
        # The true gradient is orthogonal to the weights, so what is not is noise.
        gradient -= (gradient * self.weights).sum(axis=1, keepdims=True)
        step_size = np.minimum(self._step_size * self.scale, _MAX_STEP_SIZE)
        self._velocity = _MOMENTUM * self._velocity + (1 - _MOMENTUM) * step_size * gradient
        np.clip(self._velocity, -_MAX_VELOCITY, _MAX_VELOCITY, out=self._velocity)
        self._moved += self._velocity
        self._shrinkage.add(noisy_mean)
        self.weights = exponentiate(self._log_prior + self._shrinkage.factor * self._moved)
        if step >= self._first_averaged:
            self._averaged += self.weights
        self._set_scale(step + 1)

    def result(self) -> Array:
        return normalise(self._averaged, self._offered)

    def _set_scale(self, step: int) -> None:
        """Spend more of the clip norm on the sources that have weight, so that theirs is measured best.

        Sources without weight have the largest ratios. Unscaled, these would clip the very records that
        keep an overconfident source from taking all the weight.
        """
        emphasis = (self.weights + 0.2 / np.sqrt(self._num_offered)) * self._offered
        emphasis /= np.sqrt(np.square(emphasis).sum(axis=1, keepdims=True) / self._num_offered)
        # Once a few sources have all the weight, that would clip them too hard, the more so the larger k.
        emphasis /= np.maximum(emphasis.max(axis=1, keepdims=True) / 4, 1) ** 0.6
        # A threshold above every possible gradient would add noise for nothing. The largest gradient is
        # that of a record which one source alone explains: its ratio is 1 / w there and 0 elsewhere.
        ratio = np.divide(1, self.weights, out=np.ones_like(emphasis), where=self._offered)
        squares = np.square(emphasis)
        largest = math.sqrt(max(squares.sum() + (squares * ratio * (ratio - 2)).max(axis=1).sum(), 1))
        self.scale = emphasis / min(float(self._thresholds[step]), largest)


class _JamesStein:
    """Shrinks the weights towards the prior, until the steps add up to more than noise would.

    `factor` is the root of the share of their sum's squared norm that noise does not explain, less a margin.
    It never falls, since the gradients vanish as the weights converge.
    """

    def __init__(self, offered: NDArray[np.bool_], step_noise: float) -> None:
        self.factor = 0.0
        self._offered = offered
        size = int(offered.sum())
        self._sum = np.zeros(size)
        self._noise_per_step = step_noise**2 * (size + _MARGIN_IN_DEVIATIONS * math.sqrt(2 * size))
        self._noise = 0.0

    def add(self, noisy_mean: Array) -> None:
        self._sum += noisy_mean[self._offered]
        self._noise += self._noise_per_step
        if (energy := float(self._sum @ self._sum)) > self._noise:
            self.factor = max(self.factor, math.sqrt(1 - self._noise / energy))


def _clip_threshold(noise_level: float, num_outputs: int, num_sources: float) -> float:
    """The norm above which a gradient is clipped. Less noise makes it worth paying for less bias.

    It grows slowly with the size of the matrix, since a unit's gradient is large on few outputs and sources.
    """
    per_entry = max(0.87 * math.pow(noise_level, -0.25), 2)
    return per_entry * math.pow(num_outputs, 0.1) * math.pow(num_sources, 1 / 6)


def _total_step_size(noise_level: float, num_outputs: int, num_sources: float) -> float:
    """The sum of the step sizes, for gradients of norm 1.

    Noise alone would move a log-weight by about 2.5, and by less where it is longer than any mean gradient.
    """
    noise_norm = noise_level * math.sqrt(num_outputs * num_sources)
    return 2.5 / noise_level / (1 + noise_norm / 0.5)

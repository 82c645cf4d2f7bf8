"""How far DP-SGD should take a linear head, by a quadratic model of its loss.

Along a principal axis of variance u, an output of curvature h that is off by w has the gradient h u w. If w
is normal with deviation τ and the gradient's noise is s, the axis can be learned where τ h u > s. Descent
whose step sizes add up to a length K fits the axes with K h u > 1 and hardly moves along the others, so the
best K is about τ / s. It falls to zero with the budget. Without noise it is n τ², as under a ridge penalty.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mixmin.training.loop import MOMENTUM

# The prior of τ, for a new head and for a pretrained one, and its binary logarithm's deviation.
_SPREAD_OF_NEW, _SPREAD_OF_PRETRAINED, _LOG_IN_DOUBT = 1.5, 0.5, 1.0
_RIDGE, _SAMPLING = 25.0, 0.04
MOST_SCALE, _NOISE_AT_HALF_SCALE = 1.5, 0.025
_WITH_NOISE, _WITHOUT_NOISE = 0.5, 1.0


def usual_spread(*, is_new: bool, num_classes: int) -> float:
    """The right class's logit must beat the largest of the others, which grows as the root of a logarithm."""
    return (_SPREAD_OF_NEW if is_new else _SPREAD_OF_PRETRAINED) * math.sqrt(math.log2(num_classes))


def balance(curvatures: Tensor, *, is_softmax: bool) -> float:
    """1 where all classes are equally likely, and near 0 for a rare one."""
    size = len(curvatures)
    return min(float(curvatures.mean()) / ((size - 1) / size**2 if is_softmax else 0.25), 1.0)


def ridge_of(noise: float, units: float) -> float:
    """For whitening. `noise` is that of all steps together, and even without it a sample says only so
    much."""
    return _RIDGE * math.hypot(noise, _SAMPLING / math.sqrt(units))


@dataclass(frozen=True)
class Problem:
    """All of this is public, or follows from noisy sums. Features have norm 1."""

    variances: Tensor
    curvatures: Tensor
    """Of each output."""
    units: float
    noise: float
    """In one step's mean gradient."""
    prior: float
    """τ, as far as it is known."""
    stiffening: float = 1.0

    def loss_scale(self, count: int, *, is_softmax: bool) -> float:
        """A factor on the loss, so that more of the clip norm is used where noise matters more than bias.

        Clipping only sharpens the probabilities of balanced classes, which the line search undoes. It would
        make a rare class rarer.
        """
        noise = self.noise**2 * len(self.variances) / count
        return 1 + MOST_SCALE * balance(self.curvatures, is_softmax=is_softmax) ** 2 * noise / (
            noise + _NOISE_AT_HALF_SCALE**2
        )

    def spread(self, gradient: Tensor, count: int, sample_rate: float) -> float:
        """τ, from the norm of the mean gradient of `count` steps at the initial head."""
        prior = self.prior
        logs = torch.linspace(-4, 4, 81)
        concentration = float(self.variances.square().sum())
        sampling = float(self.curvatures.sum()) / self.units * (1 + (1 - sample_rate) / (sample_rate * count))
        signal = sampling + (prior * 2**logs) ** 2 * self.curvatures.square().sum() * concentration
        noise = self.noise**2 / count
        doubt = 2 * gradient.numel() * noise**2 + 4 * noise * signal + (0.3 * signal) ** 2
        misfit = (gradient.square().sum() - gradient.numel() * noise - signal) ** 2 / doubt + doubt.log()
        posterior = (-(misfit + (logs / _LOG_IN_DOUBT) ** 2) / 2).softmax(dim=0)
        return prior * 2 ** float(posterior @ logs)

    def length(self, count: int) -> float:
        """K, with `count` steps."""
        spread = self.prior
        through_noise = self.noise / math.sqrt(count) / (_WITH_NOISE * spread)
        return 1 / (through_noise + 1 / (_WITHOUT_NOISE * self.units * spread**2))

    @property
    def largest_rates(self) -> Tensor:
        """Half of those at which descent would diverge."""
        return 1 / (
            self.stiffening * self.curvatures.clamp(min=self.curvatures.mean()) * self.variances.max()
        )

    def rates(self, length: float, count: int, averaging: float) -> tuple[Tensor, float]:
        """Each output's step size, and the least momentum with which they go so far.

        Momentum weighs the last steps less, and so averages less of the noise away.
        """
        wanted = length / (count * (1 - averaging / 2))
        momentum = min(max(1 - float((self.largest_rates / wanted).min()), 0.0), MOMENTUM)
        return self.largest_rates.clamp(max=wanted * (1 - momentum)), momentum

    def leverages(self, length: float) -> Tensor:
        """How far a unit's residual of 1 moves its own outputs, against a fit that left it out."""
        stiffness = self.curvatures[:, None] * self.variances
        fitted = -torch.expm1(-length * stiffness).sum(dim=1) / self.units
        return fitted / (1 - fitted.clamp(max=0.5)) / self.curvatures

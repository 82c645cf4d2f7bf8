"""Privacy loss distributions (PLD) on a grid, from which δ can be read at every ε.

The mass between two grid points is shared between them so that it keeps its probability under both data sets
(Doroshenko et al., 2022). The true outputs can be simulated from the result, so it can only overstate δ,
however it is composed. So can a tail that is moved to a higher loss.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.fft import irfft, next_fast_len, rfft
from scipy.special import expit, ndtr, ndtri

from mixmin.privacy.mechanism import GaussianMechanism

MAX_LOSS = 500.0
"""A step's loss above this counts as infinite. Its exponential still fits a float."""
# The mass of a tail that is cut off, and the allowance for the rounding of one convolution.
_NEGLIGIBLE = 1e-14
_MAX_POINTS = 2**16
_POINTS_PER_DEVIATION = 256


@dataclass(frozen=True, eq=False)
class LossDistribution:
    """`masses` lie on consecutive multiples of `spacing`, a power of two, from `first` × `spacing` on."""

    spacing: float
    first: int
    masses: NDArray[np.float64]
    infinite: float

    def __post_init__(self) -> None:
        if not (self.masses.min() >= 0 and self.masses.sum() + self.infinite > 1 - 1e-6):
            raise ArithmeticError("a privacy loss distribution lost mass, so no guarantee can be stated")

    @property
    def losses(self) -> NDArray[np.float64]:
        return (self.first + np.arange(len(self.masses), dtype=np.float64)) * self.spacing

    def delta(self, epsilon: ArrayLike) -> NDArray[np.float64]:
        """The privacy profile: the mean of max(0, 1 − exp(ε − loss))."""
        losses, masses = self.losses[::-1], self.masses[::-1]
        above = len(losses) - np.searchsorted(self.losses, epsilon, side="right")
        with np.errstate(divide="ignore"):
            log_other = np.logaddexp.accumulate(np.r_[-np.inf, np.log(masses) - losses])
        finite = np.r_[0, np.cumsum(masses)][above] - np.exp(np.add(epsilon, log_other[above]))
        return np.asarray(np.clip(self.infinite + finite, 0, 1))

    def epsilon(self, delta: float) -> float:
        """The least ε at which the profile is at most `delta`."""
        bends = np.unique(np.r_[0, self.losses].clip(0))
        deltas = self.delta(bends)
        if deltas[-1] > delta:
            return math.inf
        if (after := int(np.argmax(deltas <= delta))) == 0:
            return 0.0
        # Between two losses the profile is linear in exp(ε).
        share = (delta - deltas[after]) / (deltas[after - 1] - deltas[after])
        return float(bends[after] + math.log1p(share * math.expm1(bends[after - 1] - bends[after])))

    def compose(self, other: LossDistribution) -> LossDistribution:
        spacing = max(self.spacing, other.spacing)
        one, two = self._coarsened(spacing), other._coarsened(spacing)
        size = len(one.masses) + len(two.masses) - 1
        padded = next_fast_len(size, real=True)
        masses = irfft(rfft(one.masses, padded) * rfft(two.masses, padded), padded)[:size]
        infinite = min(1.0, one.infinite + two.infinite * (1 - one.infinite) + _NEGLIGIBLE)
        return LossDistribution(spacing, one.first + two.first, np.maximum(masses, 0), infinite)._compact()

    def repeated(self, times: int) -> LossDistribution:
        if times == 1:
            return self
        half = self.repeated(times // 2)
        return half.compose(half).compose(self) if times % 2 else half.compose(half)

    def _compact(self) -> LossDistribution:
        """Without negligible tails, on a grid no finer than its spread calls for."""
        high = max(1, len(self.masses) - int(np.searchsorted(np.cumsum(self.masses[::-1]), _NEGLIGIBLE)))
        low = min(high - 1, int(np.searchsorted(np.cumsum(self.masses), _NEGLIGIBLE)))
        masses = self.masses[low:high].copy()
        masses[0] += self.masses[:low].sum()
        cut = LossDistribution(
            self.spacing, self.first + low, masses, self.infinite + self.masses[high:].sum()
        )
        points = np.arange(len(masses))
        deviation = math.sqrt(masses @ (points - masses @ points / max(masses.sum(), _NEGLIGIBLE)) ** 2)
        factor = max(1, deviation / _POINTS_PER_DEVIATION, len(masses) / _MAX_POINTS)
        return cut._coarsened(self.spacing * _power_of_two(factor))

    def _coarsened(self, spacing: float) -> LossDistribution:
        if spacing == self.spacing:
            return self
        return _on_grid(self.losses, self.masses, self.infinite, spacing)


def loss_distributions(
    mechanisms: Iterable[GaussianMechanism], guarantees: Iterable[tuple[float, float]] = ()
) -> tuple[LossDistribution, LossDistribution]:
    """For removing a unit and for adding it: all of `mechanisms`, and the worst mechanism that meets each
    (ε, δ) of `guarantees`."""
    both = [_gaussian(one) for one in mechanisms] + [(_randomized_response(*one),) * 2 for one in guarantees]
    removing, adding = zip(*(both or [(_randomized_response(0, 0),) * 2]), strict=True)
    return reduce(LossDistribution.compose, removing), reduce(LossDistribution.compose, adding)


def _randomized_response(epsilon: float, delta: float) -> LossDistribution:
    """It dominates every (ε, δ)-DP mechanism (Kairouz, Oh and Viswanath, 2015)."""
    if not (epsilon >= 0 and delta >= 0):
        raise ValueError(f"(ε, δ) = ({epsilon}, {delta}) is no guarantee: both must be at least 0")
    if epsilon > MAX_LOSS or delta > 1:
        epsilon, delta = 0, 1
    losses = np.array([-epsilon, epsilon], dtype=np.float64)
    return _on_grid(losses, (1 - delta) * expit(losses), delta, _spacing(2 * epsilon))


@lru_cache(maxsize=64)
def _gaussian(mechanism: GaussianMechanism) -> tuple[LossDistribution, LossDistribution]:
    """In units of the noise, a step's output is N(0, 1) without the unit. With it, it is moved by `shift`
    whenever the unit is sampled."""
    noise, rate, steps = mechanism.noise_multiplier, mechanism.sample_rate, mechanism.steps
    if noise == 0:
        return (_randomized_response(0, 1),) * 2
    shift, steps = (math.sqrt(steps) / noise, 1) if rate == 1 else (1 / noise, steps)
    log_rate, log_rest = math.log(rate), math.log1p(-rate) if rate < 1 else -math.inf
    reach = shift * (shift / 2 - ndtri(_NEGLIGIBLE))
    low, high = np.clip(np.logaddexp(log_rest, log_rate + np.array([-reach, reach])), -MAX_LOSS, MAX_LOSS)
    spacing = _spacing(high - low)
    first, last = math.floor(low / spacing) - 1, math.ceil(high / spacing) + 1
    losses = np.arange(first, last + 1) * spacing
    with np.errstate(divide="ignore"):
        log_ratio = losses + np.log(-np.expm1(np.minimum(0, log_rest - losses))) - log_rate
    outputs = np.r_[-np.inf, log_ratio / shift + shift / 2, np.inf]
    absent = _normal_masses(outputs)
    present = (1 - rate) * absent + rate * _normal_masses(outputs - shift)
    return (
        _from_bins(spacing, first, present, absent).repeated(steps),
        _from_bins(spacing, -last, absent[::-1], present[::-1]).repeated(steps),
    )


def _normal_masses(edges: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each from the nearer tail, where small masses keep their precision."""
    masses = np.where(edges[1:] < 0, np.diff(ndtr(edges)), -np.diff(ndtr(-edges)))
    return np.asarray(np.maximum(0, masses), dtype=np.float64)


def _from_bins(
    spacing: float, first: int, own: NDArray[np.float64], other: NDArray[np.float64]
) -> LossDistribution:
    """From both data sets' probabilities of a loss below the grid, in each of its gaps, and above it."""
    inside = own[1:-1]
    lower = (first + np.arange(len(inside))) * spacing
    raised = np.clip((inside - np.exp(lower) * other[1:-1]) / -math.expm1(-spacing), 0, inside)
    masses = np.r_[inside - raised, 0] + np.r_[own[0], raised]
    return LossDistribution(spacing, first, masses, float(own[-1]))._compact()


def _on_grid(
    losses: NDArray[np.float64], masses: NDArray[np.float64], infinite: float, spacing: float
) -> LossDistribution:
    below = np.floor(losses / spacing)
    raised = masses * np.minimum(1, np.expm1(below * spacing - losses) / math.expm1(-spacing))
    points = (below - below[0]).astype(np.intp)
    shared = np.bincount(np.r_[points, points + 1], np.r_[masses - raised, raised])
    return LossDistribution(spacing, int(below[0]), np.asarray(shared, dtype=np.float64), infinite)


def _spacing(width: float) -> float:
    return _power_of_two(max(width, 1e-6) / _MAX_POINTS)


def _power_of_two(at_least: float) -> float:
    return 2.0 ** math.ceil(math.log2(at_least))

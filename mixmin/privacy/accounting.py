"""From mechanisms to ε, and from ε to noise.

Full batches compose exactly as Gaussian DP (Dong, Roth and Su, 2022). With subsampling we take the smaller
of two upper bounds: a privacy loss distribution, which is tight, and Rényi DP, which holds at any δ. The
divergences are Opacus's, and one that is out of range gives way to a bound that does not rest on it. Opacus
imports torch, so it is imported only when it is needed.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr

from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.pld import loss_distributions

RDP_ORDERS = (*(1 + tenth / 10 for tenth in range(1, 100)), *range(11, 64), 80, 96, 128, 192, 256, 512, 1024)
COUNT_SHARE = 0.02
"""The share of μ² that goes to a noisy count. It raises all other noise by 1%."""

# Calibrating a little below the target keeps another accountant's rounding from landing above it.
_MARGIN = 0.999
_UNSPENT = 0.002
_RENYI_ROUNDING = 1e-11


def gaussian_delta(mu: float, epsilon: float) -> float:
    """The δ of μ-Gaussian DP at `epsilon`."""
    return float(ndtr(mu / 2 - epsilon / mu) - math.exp(epsilon + log_ndtr(-mu / 2 - epsilon / mu)))


def gaussian_epsilon(mu: float, delta: float) -> float:
    """The ε of μ-Gaussian DP at `delta`."""
    if mu == math.inf:
        return math.inf
    if mu == 0 or gaussian_delta(mu, 0) <= delta:
        return 0.0
    return float(brentq(lambda epsilon: gaussian_delta(mu, epsilon) - delta, 0, mu * (mu / 2 + 40)))


@lru_cache(maxsize=256)
def budget_mu(epsilon: float, delta: float) -> float:
    """The μ of Gaussian DP that full-batch mechanisms may share, in squares, and stay within (ε, δ)."""
    _require_budget(epsilon, delta)
    if epsilon == math.inf:
        return math.inf
    target = epsilon * _MARGIN
    return float(brentq(lambda mu: gaussian_delta(mu, target) - delta, 1e-9, 2 * math.sqrt(epsilon) + 40))


def full_batch(mu: float, steps: int) -> GaussianMechanism:
    """The mechanism that spends exactly `mu` on `steps` full batches."""
    return GaussianMechanism(math.sqrt(steps) / mu, 1.0, steps)


def epsilon_spent(mechanisms: Iterable[GaussianMechanism], delta: float) -> float:
    """An upper bound on ε for a unit that takes part in all of `mechanisms`, fixed beforehand."""
    _require_delta(delta)
    return _epsilon_spent(tuple(mechanisms), delta)


@lru_cache(maxsize=256)
def calibrate(
    epsilon: float,
    delta: float,
    sample_rate: float,
    steps: int,
    alongside: tuple[GaussianMechanism, ...] = (),
) -> GaussianMechanism:
    """The mechanism with the least noise that, composed with `alongside`, stays within (ε, δ)."""
    _require_budget(epsilon, delta)
    if epsilon == math.inf:
        return GaussianMechanism(0.0, sample_rate, steps)
    target = epsilon * _MARGIN
    if not epsilon_spent(alongside, delta) < target * _MARGIN:
        raise ValueError(f"the other mechanisms leave nothing of ε = {epsilon}")
    if sample_rate == 1 and _all_full_batch(alongside):
        return full_batch(math.sqrt(budget_mu(epsilon, delta) ** 2 - _mu(alongside) ** 2), steps)

    def excess(log_noise: float) -> float:
        mechanism = GaussianMechanism(math.exp(log_noise), sample_rate, steps)
        return math.log(max(epsilon_spent((*alongside, mechanism), delta), 1e-12) / target)

    # The central limit theorem (Bu et al., 2020) starts the search close.
    own_mu = math.sqrt(max(budget_mu(epsilon, delta) ** 2 - _mu(alongside) ** 2, 1e-6))
    start = -math.log(math.log1p((own_mu / sample_rate) ** 2 / steps)) / 2
    return GaussianMechanism(math.exp(just_below_zero(excess, start, _UNSPENT)), sample_rate, steps)


def just_below_zero(falling: Callable[[float], float], point: float, tolerance: float) -> float:
    """A point at which `falling` was seen to be at most 0, and nearly 0.

    Secant steps, kept inside a bracket.
    """
    low, high, slope, value = -math.inf, math.inf, -1.1, falling(point)
    while True:
        low, high = (point, high) if value > 0 else (low, point)
        if -tolerance <= value <= 0 or high - low < 1e-4:
            return high
        step = float(np.clip((-tolerance / 2 - value) / slope, -0.5, 0.5))
        following = point + step if low < point + step < high else (low + high) / 2
        found = falling(following)
        point, value, slope = following, found, min((found - value) / (following - point), -1e-3)


def renyi_divergence(
    mechanisms: Iterable[GaussianMechanism], orders: tuple[float, ...] = RDP_ORDERS
) -> NDArray[np.float64]:
    """Rényi DP at each order.

    At an order fixed beforehand these add up, however the mechanisms are chosen.
    """
    if not all(1 < order < math.inf for order in orders):
        raise ValueError(f"a Rényi order must be finite and above 1, not {orders}")
    total = np.zeros(len(orders))
    for mechanism in mechanisms:
        total += _renyi_divergence(mechanism, orders)
    return total


def renyi_epsilon(
    divergence: NDArray[np.float64], delta: float, orders: tuple[float, ...] = RDP_ORDERS
) -> NDArray[np.float64]:
    """The ε that Rényi DP gives at each order (Balle et al., 2020, theorem 21)."""
    _require_delta(delta)
    alpha = np.asarray(orders, dtype=np.float64)
    return np.maximum(0, divergence + np.log1p(-1 / alpha) - np.log(delta * alpha) / (alpha - 1))


def renyi_delta(divergence: NDArray[np.float64], epsilons: NDArray[np.float64]) -> NDArray[np.float64]:
    """The same theorem solved for δ, at the best order."""
    alpha = np.asarray(RDP_ORDERS, dtype=np.float64)
    logs = (alpha - 1) * (divergence + np.log1p(-1 / alpha) - epsilons[:, None]) - np.log(alpha)
    return np.asarray(np.exp(logs.min(axis=1).clip(max=0)))


@cache
def _opacus() -> Any:
    """Its import calls `logging.basicConfig`, which leaves the host's logging alone if it finds a handler."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        from opacus import accountants
    finally:
        root.removeHandler(handler)
    return accountants


def _require_budget(epsilon: float, delta: float) -> None:
    if not epsilon > 0:
        raise ValueError(f"epsilon must be above 0, not {epsilon}")
    _require_delta(delta)


def _require_delta(delta: float) -> None:
    if not 0 < delta < 1:
        raise ValueError(f"delta must be between 0 and 1, not {delta}")


def _all_full_batch(mechanisms: tuple[GaussianMechanism, ...]) -> bool:
    return all(mechanism.sample_rate == 1 for mechanism in mechanisms)


def _mu(mechanisms: tuple[GaussianMechanism, ...]) -> float:
    """Gaussian DP's μ. It ignores subsampling, so it is exact for full batches and valid for all."""
    return math.sqrt(sum(mechanism.steps / mechanism.noise_multiplier**2 for mechanism in mechanisms))


@lru_cache(maxsize=1024)
def _epsilon_spent(mechanisms: tuple[GaussianMechanism, ...], delta: float) -> float:
    delta -= sum(mechanism.failure for mechanism in mechanisms)
    if delta <= 0 or any(mechanism.noise_multiplier == 0 for mechanism in mechanisms):
        return math.inf
    bound = gaussian_epsilon(_mu(mechanisms), delta)
    if _all_full_batch(mechanisms) or bound == 0:
        return bound
    tight = max(one.epsilon(delta) for one in loss_distributions(mechanisms))
    return min(bound, tight, float(renyi_epsilon(renyi_divergence(mechanisms), delta).min()))


@lru_cache(maxsize=1024)
def _renyi_divergence(mechanism: GaussianMechanism, orders: tuple[float, ...]) -> NDArray[np.float64]:
    noise, rate, steps = mechanism.noise_multiplier, mechanism.sample_rate, mechanism.steps
    if noise == 0:
        return np.full(len(orders), math.inf)
    if rate == 1:
        return np.asarray(np.multiply(orders, steps) / (2 * noise**2), dtype=np.float64)
    return np.array([_step_divergence(noise, rate, order) * steps for order in orders])


@lru_cache(maxsize=1024)
def _step_divergence(noise: float, rate: float, order: float) -> float:
    """Opacus's value if it lies between two proven limits, and otherwise the upper one.

    Its series for a fractional order stops at the first small term, which at a high order is the very first.
    The divergence rises with the order, and times (order − 1) it is convex (van Erven and Harremoës, 2014).
    """
    if order == 1:
        return 0.0
    whole, fraction = divmod(order, 1)
    if fraction:
        low, following = (_step_divergence(noise, rate, own) for own in (whole, whole + 1))
        high = ((1 - fraction) * (whole - 1) * low + fraction * whole * following) / (order - 1)
    else:
        # The closed forms at order 2, and without subsampling.
        low = float(np.logaddexp(math.log1p(-(rate**2)), 2 * math.log(rate) + noise**-2))
        high = order / (2 * noise**2)
    try:
        found = float(
            _opacus().analysis.rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=float(order))
        )
    except (ValueError, ArithmeticError):
        return high
    rounding = _RENYI_ROUNDING * (1 + low)
    return max(found, 0.0) if low - rounding <= found <= high + rounding else high

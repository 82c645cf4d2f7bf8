"""DP-SGD on the simplex."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from mixmin.mixture.scores import Array, Likelihood, Scores, require_likelihood
from mixmin.privacy.accounting import full_batch
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.mechanism import GaussianMechanism, Observer


def plan_learner(
    mu: float, *, num_units: float, num_outputs: int, num_sources: int, likelihood: Likelihood
) -> GaussianMechanism:
    """The full-batch mechanism that spends exactly `mu`, from public values alone."""
    require_likelihood(likelihood)
    return full_batch(mu, 300 if mu == math.inf else 4 if likelihood == "sequence" else 30)


def descend(
    log_likelihoods: ArrayLike,
    units: ArrayLike,
    *,
    mechanism: GaussianMechanism,
    key: SecretKey,
    num_units: float,
    prior: ArrayLike,
    likelihood: Likelihood,
    observer: Observer | None = None,
) -> Array:
    """Learn [outputs, k] weights. Guarantee: that of `mechanism`, for adding or removing one unit."""
    weights = np.asarray(prior, dtype=np.float64)
    offered = weights > 0
    scores = Scores.read(log_likelihoods, units, offered)
    clip_norm = 1.0 if likelihood == "sequence" else math.sqrt(weights.size) / 2
    for step in range(mechanism.steps):
        ratios = scores.relative / (scores.relative @ weights[..., None])
        pulls = ratios * weights[:, None] if likelihood == "sequence" else (ratios - 1) * offered[:, None]
        pulls = scores.sum_by_unit(pulls * (scores.informative * scores.record_shares)[..., None])
        norms = np.sqrt(np.einsum("tuk,tuk->u", pulls, pulls))
        total = (clip_norm / np.maximum(norms, clip_norm)) @ pulls
        noisy = mechanism.add_noise(total, clip_norm, key, step)
        if observer:
            observer(step, noisy)
        if likelihood == "sequence":
            weights = np.maximum(noisy / num_units, 1e-4) * offered
        else:
            rate = min(1, num_units / (1 + 10 * mechanism.noise_multiplier * clip_norm))
            weights = np.maximum(weights * np.exp(np.clip(rate * noisy / num_units, -2, 2)), 1e-9) * offered
        weights /= weights.sum(axis=1, keepdims=True)
    return weights

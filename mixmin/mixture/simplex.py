"""The one way in which the learner makes weights."""

import numpy as np
from numpy.typing import NDArray

from mixmin.mixture.scores import Array

_MIN_WEIGHT = 1e-12


def normalise(masses: Array, offered: NDArray[np.bool_]) -> Array:
    """Rows that add up to 1: exactly 0 where not `offered`, and elsewhere large enough to divide by."""
    weights: Array = np.maximum(masses, _MIN_WEIGHT) * offered
    weights /= weights.sum(axis=1, keepdims=True)
    return weights


def logarithm(weights: Array) -> Array:
    """Log-weights, which are -inf for a source that is not on offer."""
    return np.log(weights, out=np.full_like(weights, -np.inf), where=weights > 0)


def exponentiate(log_weights: Array) -> Array:
    """The inverse of `logarithm`, whatever constant was added to a row."""
    return normalise(np.exp(log_weights - log_weights.max(axis=1, keepdims=True)), log_weights > -np.inf)

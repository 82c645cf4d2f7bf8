"""The one way in which the learner makes weights."""

import numpy as np
from numpy.typing import NDArray

from mixmin.mixture.scores import Array

_LEAST_WEIGHT = 1e-12


def normalise(masses: Array, offered: NDArray[np.bool_]) -> Array:
    """Rows that add up to 1: exactly 0 where not `offered`, and elsewhere large enough to divide by."""
    weights: Array = np.maximum(masses, _LEAST_WEIGHT) * offered
    weights /= weights.sum(axis=1, keepdims=True)
    return weights

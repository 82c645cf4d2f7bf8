"""From probabilities to yes or no, by thresholds that never saw the rows that they decide."""

from __future__ import annotations

import numpy as np

from mixmin.evaluation.bootstrap import Array


def youden_thresholds(labels: Array, scores: Array) -> Array:
    """For each class, where sensitivity + specificity is largest. NaN without both outcomes."""
    return np.array([_youden(y, s) for y, s in zip(labels.T, scores.T, strict=True)])


def _youden(labels: Array, scores: Array) -> float:
    positives, negatives = np.sort(scores[labels == 1]), np.sort(scores[labels == 0])
    if not len(positives) or not len(negatives):
        return np.nan
    cleared = np.searchsorted(negatives, positives)
    best = np.argmax(cleared / len(negatives) - np.searchsorted(positives, positives) / len(positives))
    # Halfway to the next negative, since new positives fall on either side of the last one seen.
    return float((positives[best] + negatives[cleared[best] - 1]) / 2 if cleared[best] else positives[best])

"""The points of one class's curves, few enough to draw."""

from __future__ import annotations

import numpy as np
from sklearn.metrics import roc_curve

from mixmin.evaluation.bootstrap import Array

_ROC_POINTS = 120
_MOST_GROUPS, _SMALLEST_GROUP = 10, 25


def roc_points(labels: Array, scores: Array) -> list[list[float]]:
    """Pairs of 1 - specificity and sensitivity."""
    known = labels >= 0
    if len(np.unique(labels[known])) < 2:
        return []
    points = np.column_stack(roc_curve(labels[known], scores[known])[:2])
    along = np.searchsorted(points.sum(axis=1), np.linspace(0, 2, _ROC_POINTS))
    return list(points[np.unique(along)].round(4).tolist())


def calibration_points(labels: Array, scores: Array) -> list[list[float]]:
    """Pairs of the mean predicted chance and the share of positives, in groups of equal size."""
    labels, scores = labels[labels >= 0], scores[labels >= 0]
    if not len(labels):
        return []
    num_groups = int(np.clip(len(labels) // _SMALLEST_GROUP, 1, _MOST_GROUPS))
    groups = np.searchsorted(np.quantile(scores, np.arange(1, num_groups) / num_groups), scores)
    return [
        [round(float(values[groups == group].mean()), 4) for values in (scores, labels)]
        for group in np.unique(groups)
    ]

"""The points of one class's ROC curve, few enough to draw."""

from __future__ import annotations

import numpy as np
from sklearn.metrics import roc_curve

from mixmin.evaluation.bootstrap import Array

_ROC_POINTS = 120


def roc_points(labels: Array, scores: Array) -> list[list[float]]:
    """Pairs of 1 - specificity and sensitivity."""
    known = labels >= 0
    if len(np.unique(labels[known])) < 2:
        return []
    points = np.column_stack(roc_curve(labels[known], scores[known])[:2])
    along = np.searchsorted(points.sum(axis=1), np.linspace(0, 2, _ROC_POINTS))
    return list(points[np.unique(along)].round(4).tolist())

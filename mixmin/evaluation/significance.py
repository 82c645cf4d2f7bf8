"""Hanley and McNeil's test of two AUROCs on the same records, which takes the records as independent."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import ndtr

from mixmin.evaluation.bootstrap import Estimate


def hanley_mcneil_error(auroc: float, num_positives: int, num_negatives: int) -> float:
    """The standard error of an AUROC (Hanley and McNeil, 1982)."""
    two_positives, two_negatives = auroc / (2 - auroc), 2 * auroc**2 / (1 + auroc)
    variance = (
        auroc * (1 - auroc)
        + (num_positives - 1) * (two_positives - auroc**2)
        + (num_negatives - 1) * (two_negatives - auroc**2)
    )
    return math.sqrt(max(variance, 0) / (num_positives * num_negatives))


def hanley_mcneil_p(first: Estimate, second: Estimate, num_positives: int, num_negatives: int) -> float:
    """Two-sided (1983). The areas' correlation, which that paper looks up in a table, is the resamples'."""
    if np.isnan(first.value - second.value):
        return math.nan
    shared = min(len(first.resampled), len(second.resampled))
    pairs = np.array([first.resampled[:shared], second.resampled[:shared]])
    pairs = pairs[:, ~np.isnan(pairs).any(axis=0)]
    correlation = np.corrcoef(pairs)[0, 1] if np.ptp(pairs, axis=1).all() else 0.0
    one, other = (
        hanley_mcneil_error(float(each.value), num_positives, num_negatives) for each in (first, second)
    )
    error = math.sqrt(max(0, one**2 + other**2 - 2 * correlation * one * other))
    difference = abs(float(first.value - second.value))
    return float(2 * ndtr(-difference / error)) if error else float(difference == 0)

"""Means over seeds, and 95% intervals for differences between runs that share their seeds."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import stats

Scores = Sequence[float | None]
"""One for each seed. It is None where the test units have no positive."""
Interval = dict[str, float | None]

DIGITS = 4


def rounded(value: float | None) -> float | None:
    return None if value is None or not np.isfinite(value) else round(float(value), DIGITS)


def mean(scores: Scores) -> float | None:
    known = [score for score in scores if score is not None]
    return rounded(float(np.mean(known))) if known else None


def difference(scores: Scores, baseline: Scores) -> Interval:
    """The mean of the differences, with Student's interval. One seed gives no interval."""
    pairs = zip(scores, baseline, strict=True)
    gains = [ours - theirs for ours, theirs in pairs if ours is not None and theirs is not None]
    if len(gains) < 2:
        return {"value": mean(gains), "low": None, "high": None}
    centre, margin = float(np.mean(gains)), stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains)
    return {"value": rounded(centre), "low": rounded(centre - margin), "high": rounded(centre + margin)}

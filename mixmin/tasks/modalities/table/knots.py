"""Placing a column's knots, and centring its features."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import torch

from mixmin.models.table_models import TableModel
from mixmin.models.table_release import MISSING
from mixmin.tasks.base import Array

TAIL = 0.005


@torch.no_grad()
def place(model: TableModel, column: int, values: Array, weights: Array, tail: float = TAIL) -> None:
    """Fit a column's encoding to these cells. They must be public, or a mechanism's output."""
    encoding, filled = model.table.encoding, np.isfinite(values)
    distinct, places = np.unique(values[filled].astype(np.float32), return_inverse=True)
    if not len(distinct) or (len(distinct) < 2 and not np.isnan(values).any()):
        return
    masses = np.bincount(places, weights[filled]).astype(np.float64)
    missing = weights[np.isnan(values)].sum()
    share_missing = missing / (missing + masses.sum())
    masses /= masses.sum()
    ramps, flags = (
        (own == column).nonzero().flatten().tolist() for own in (encoding.ramp_columns, encoding.flag_columns)
    )
    means = {len(encoding.lows) + column: MISSING * share_missing}
    if len(ramps) and len(distinct) > 1:
        knots = _knots(distinct.astype(np.float64), masses, len(ramps), tail)
        placed = torch.from_numpy(knots).to(encoding.lows)
        encoding.lows[ramps], encoding.highs[ramps] = placed[:-1], placed[1:]
        for ramp, ends in zip(ramps, pairwise(knots), strict=True):
            means[ramp] = masses @ np.interp(distinct, ends, [0, 1])
    first_flag = len(encoding.lows) + len(model.columns)
    if flags:
        counts = np.bincount(distinct.astype(np.intp), masses, len(flags))
        means |= {first_flag + flag: (1 - share_missing) * counts[index] for index, flag in enumerate(flags)}
    encoding.means[list(means)] = torch.tensor([*means.values()]).to(encoding.means)


def _knots(values: Array, masses: Array, num_ramps: int, tail: float) -> Array:
    """Quantiles, for which no single value counts as more than a ramp's share: most gains or doses are 0."""
    if len(values) <= num_ramps + 1:
        return np.pad(values, (0, num_ramps + 1 - len(values)), mode="edge")
    for _ in range(50):
        masses = masses / masses.sum()
        if masses.max() <= 1 / (num_ramps + 1):
            break
        masses = np.minimum(masses, 1 / (num_ramps + 1))
    levels = np.linspace(tail, 1 - tail, num_ramps + 1) * masses.sum()
    return np.asarray(values[np.searchsorted(np.cumsum(masses), levels)])

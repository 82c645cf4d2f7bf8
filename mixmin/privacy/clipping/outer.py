"""Clipped sums of outer products: a linear layer's gradient, a mean or a second moment, with no model to
trace."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mixmin.privacy.clipping.clipper import Part
from mixmin.privacy.clipping.precision import full_precision

LEFT, RIGHT = "left", "right"

_RECORDS_AT_ONCE = 4096
# Below the first, a square underflows. The second covers the rounding in a sum whose terms cancel.
_LEAST_NORM, _MARGIN = 1e-18, 2**-18


@dataclass(frozen=True)
class OuterClipper:
    """Sums, over units, the clipped mean of `LEFT` ⊗ `RIGHT` over the unit's records.

    Guarantee: adding or removing one unit moves the sum by at most `clip_norm`, up to rounding, provided that
    each row of a batch follows from its own record. A unit whose rows are not finite counts as zero.
    """

    shape: tuple[int, int]
    clip_norm: float
    device: ClassVar = torch.device("cpu")
    dtype: ClassVar = torch.float32

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def sum_parts(self, parts: Iterable[Part], num_units: int = 0) -> Tensor:
        """Flat, and in double precision."""
        total, seen = torch.zeros(self.shape, dtype=torch.float64), []
        for units, load in parts:
            order = np.argsort(units, kind="stable")
            starts = np.flatnonzero(np.diff(units[order], prepend=-1, append=-1))
            seen.append(units[order[starts[:-1]]])
            cuts = np.unique(np.searchsorted(starts, [*range(0, len(units), _RECORDS_AT_ONCE), len(units)]))
            for first, last in pairwise(cuts.tolist()):
                batch, sizes = load(order[starts[first] : starts[last]]), np.diff(starts[first : last + 1])
                with torch.no_grad(), full_precision(self.device):
                    total += self._sum(batch[LEFT].float(), batch[RIGHT].float(), torch.from_numpy(sizes))
        if len(seen) > 1 and len(np.unique(np.concatenate(seen))) < sum(map(len, seen)):
            raise ValueError("a unit is in two parts of the batch, and would be clipped twice")
        return total.flatten()

    def weights(self, norms: Tensor) -> Tensor:
        return (self.clip_norm / norms).clamp(max=1)

    def _sum(self, left: Tensor, right: Tensor, sizes: Tensor) -> Tensor:
        norms = (left.norm(dim=1) + _LEAST_NORM) * (right.norm(dim=1) + _LEAST_NORM)
        if len(sizes) < len(norms):
            owners = torch.repeat_interleave(sizes)
            left = left / sizes[owners, None]
            bounds = norms.new_zeros(len(sizes), dtype=torch.float64).index_add_(0, owners, norms.double())
            norms = self._of_units(left, right, sizes, (bounds / sizes).float())[owners]
        left = left * self.weights(norms)[:, None]
        if not (is_finite := norms.isfinite()).all():
            left, right = left[is_finite], right[is_finite]
        return left.T @ right

    def _of_units(self, left: Tensor, right: Tensor, sizes: Tensor, bounds: Tensor) -> Tensor:
        """`bounds` are by the triangle inequality, which will do for a unit that it hardly clips."""
        is_loose = (sizes > 1) & (bounds > 1.001 * self.clip_norm) & bounds.isfinite()
        if not is_loose.any():
            return bounds
        rows, own = is_loose.repeat_interleave(sizes).nonzero().flatten(), sizes[is_loose]
        squares = torch.zeros(len(own))
        for column in left[rows].T.contiguous():
            sums = functional.embedding_bag(
                rows, right, own.cumsum(0) - own, mode="sum", per_sample_weights=column
            )
            squares += sums.norm(dim=1).square()
        return bounds.masked_scatter(is_loose, squares.sqrt() + _MARGIN * bounds[is_loose])

"""Weighing a unit by its number of records, so that the fit is that of the records.

The mean of each unit's records would give more say to the records of small units. Where their number depends
on the outcome, as when a patient's rows end at death, the probabilities are then wrong even without noise. So
a unit gives the sum of its records, over one divisor for all units, and that is clipped. A small divisor
clips more and a large one leaves less signal, and one noisy histogram tells which is best.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mixmin.privacy.clipping import Batch
from mixmin.privacy.dp_sgd import UnitExamples

_SIZES = 2.0 ** torch.arange(16)
NUM_BINS = 2 * len(_SIZES)

# The lognormal distributions that are fitted to a histogram, in binary logarithms.
_MEDIANS, _DEVIATIONS, _QUANTILES = torch.arange(-2, 15, 0.25), torch.arange(0, 2.1, 0.5), 64
# In deviations of the noise.
_STANDS_OUT, _LIKELY = 5.0, 2.0
# The expected number of units may be off, so the shares need not add up to 1.
_LEAST_TOTAL = 0.7
# What noise costs against bias. Features' statistics only set the coordinates, where a bias does little harm.
_COST_IN_RESIDUALS, _COST_IN_STATISTICS = 4.0, 200.0


@dataclass(frozen=True)
class Weighing:
    """A unit of n records gives their mean times min(n, `cap`) / `divisor`. By default that is their mean."""

    divisor: float = 1.0
    cap: float = 1.0
    mean_size: float = 1.0
    """The mean of min(n, `cap`) over units."""


def unit_sizes(
    examples: UnitExamples, labels: Callable[[Batch], Tensor] | None, max_examples: int | None, at_once: int
) -> Tensor:
    """[units, 2], each from its own unit alone: its records, and how many records' worth of labels they hold.

    The second is about the norm of the unit's summed residuals. It is 1 for a stay that ends in one event,
    however long, and the number of records for a diagnosis that all of them repeat.
    """
    sizes, owners = torch.from_numpy(examples.sizes).float(), torch.from_numpy(examples.owners)
    if labels is None or not len(owners):
        return torch.stack([sizes, sizes], dim=1)
    totals = None
    for rows, batch in examples.in_blocks(at_once):
        own = functional.normalize(labels(batch))
        totals = own.new_zeros(len(sizes), own.shape[1]) if totals is None else totals
        totals.index_add_(0, owners[rows], own)
    assert totals is not None
    norms = totals.norm(dim=1)
    # A record that is drawn stands for those that are not.
    return torch.stack([sizes, norms.maximum(sizes / (max_examples or math.inf)) * (norms > 0)], dim=1)


def bins(sizes: Tensor) -> Tensor:
    """[units, NUM_BINS] of norm at most 1, from `unit_sizes`."""
    return _places(sizes).flatten(1) / math.sqrt(2)


def weighings(
    histogram: Tensor, noise: float, whole_noise: float, num_outputs: int
) -> tuple[Weighing, Weighing]:
    """For vectors that may all have norm 1, and for residuals. This is post-processing.

    `histogram` is the units' mean of `bins`, with `noise`, and `whole_noise` is that of all steps together.
    """
    (by_size, by_labels), noise = histogram.view(2, -1) * math.sqrt(2), noise * math.sqrt(2)
    if not noise:
        mean = float(by_size @ _SIZES / by_size.sum()) if by_size.any() else 1.0
        return Weighing(mean, math.inf, mean), Weighing(mean, math.inf, mean)
    shares = _denoised(by_size, noise)
    # Unless the histogram shows otherwise, each unit has one record.
    single = by_size[0].clamp(min=_LEAST_TOTAL) * _places(_SIZES[0])
    if not shares.any() or _misfit(by_size, single, noise) - _misfit(by_size, shares, noise) < _STANDS_OUT**2:
        return Weighing(), Weighing()
    shares = shares / shares.sum()
    mean, cap = float(shares @ _SIZES), _best_bound(shares, _COST_IN_STATISTICS * whole_noise)
    # Beyond the largest unit there is only noise.
    of_labels = _denoised(by_labels * (_SIZES[shares > 0].max() >= _SIZES), noise)
    divisor = mean
    if _misfit(by_labels, 0 * of_labels, noise) - _misfit(by_labels, of_labels, noise) > _LIKELY**2:
        divisor = _best_bound(of_labels, _COST_IN_RESIDUALS * math.sqrt(num_outputs) * whole_noise)
    return Weighing(cap, cap, float(shares @ _SIZES.clamp(max=cap))), Weighing(divisor, math.inf, mean)


def _places(sizes: Tensor) -> Tensor:
    """A size is shared between the two powers of 2 around it, in the way that keeps the mean."""
    ratios = sizes.clamp(max=_SIZES[-1])[..., None] / _SIZES
    return torch.minimum(2 * ratios - 1, 2 - ratios).clamp(min=0)


def _denoised(histogram: Tensor, noise: float) -> Tensor:
    """The nearest multiple of a lognormal, which joins bins that noise would hide, and what stands out."""
    normal = torch.special.ndtri((torch.arange(_QUANTILES) + 0.5) / _QUANTILES)
    logs = (_MEDIANS[:, None, None] + _DEVIATIONS[:, None] * normal).flatten(0, 1)
    shapes = functional.normalize(_places((2**logs).round().clamp(min=1)).mean(dim=1))
    heights = (shapes @ histogram).clamp(min=0)
    # A tail costs much signal, so it must explain more than noise would.
    best = (heights**2 - (_LIKELY * noise) ** 2 * _DEVIATIONS.repeat(len(_MEDIANS))).argmax()
    fitted = heights[best] * shapes[best]
    return histogram.where((histogram - fitted).abs() > _STANDS_OUT * noise, fitted).clamp(min=0)


def _misfit(histogram: Tensor, shares: Tensor, noise: float) -> float:
    return float((histogram - shares).square().sum()) / noise**2


def _best_bound(shares: Tensor, noise: float) -> float:
    """The bound on sizes with the least relative error in their sum: what it cuts off, and the noise."""
    kept = torch.minimum(_SIZES[:, None], _SIZES) @ shares
    return float(_SIZES[torch.hypot(1 - kept / kept[-1], noise * _SIZES / kept).argmin()])

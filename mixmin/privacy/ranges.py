"""Where the numbers of a table's columns lie, for columns whose range is neither declared nor public."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from mixmin.privacy.keys import SecretKey
from mixmin.privacy.mechanism import GaussianMechanism

Array = NDArray[np.float64]

# The grid is fixed: zero and, for each sign, these binades (from one power of two to the next), each cut into
# equal parts.
_LOWEST_POWER, _NUM_POWERS, _PARTS = -24, 72, 32
_NUM_BINS = 2 * _NUM_POWERS + 1
# Of the squared norm. A binade is found first, so a part of one may be noisier.
_WEIGHTS = np.sqrt([0.7, 0.3])
# In standard deviations of the noise. Little is asked of a binade beside one that has passed.
_ALONE, _BESIDE_ANOTHER, _PART = 4.0, 1.5, 2.0


def noisy_histogram(
    values: NDArray[np.floating], owners: NDArray[np.intp], mechanism: GaussianMechanism, key: SecretKey
) -> Array:
    """[columns, binades, 1 + parts]: how many units have their [records, columns] values in each bin.

    Guarantee: that of `mechanism`, one full-batch step. In each column a record is in one binade and one part
    at most, with weights that give all columns together a norm of at most 1. A unit adds its records' mean.
    """
    if (mechanism.sample_rate, mechanism.steps) != (1, 1):
        raise ValueError("the ranges are one step on the full batch")
    shares = 1 / np.bincount(owners)[owners]
    parts = np.zeros((values.shape[1], _NUM_BINS * _PARTS))
    for counts, column in zip(parts, values.T, strict=True):
        known = np.isfinite(column)
        counts += np.bincount(_places(column[known].astype(np.float64)), shares[known], len(counts))
    by_bin = parts.reshape(len(parts), _NUM_BINS, _PARTS)
    scales = _scales(len(parts))
    counts = np.concatenate([by_bin.sum(axis=2, keepdims=True), by_bin], axis=2)
    return np.asarray(mechanism.add_noise(counts * scales, 1.0, key, 0) / scales)


def distributions(histogram: Array, mechanism: GaussianMechanism) -> Iterator[tuple[Array, Array]]:
    """For each column, values and their weights: what stands out of the noise. This is post-processing."""
    of_binade, of_part = mechanism.noise_multiplier / _scales(len(histogram))[:2]
    powers = 2.0 ** (_LOWEST_POWER + np.arange(_NUM_POWERS))
    positive = powers[:, None] * (1 + np.arange(_PARTS) / _PARTS)
    values = np.concatenate([-positive[::-1], np.zeros((1, _PARTS)), positive])
    for binades, parts in zip(histogram[:, :, 0], histogram[:, :, 1:], strict=True):
        kept = (binades > _ALONE * of_binade) | (binades == binades.max())
        for _ in range(_NUM_POWERS):
            kept |= (np.convolve(kept, [1, 1, 1], "same") > 0) & (binades > _BESIDE_ANOTHER * of_binade)
        clear = np.where(parts > _PART * of_part, parts, 0)[kept]
        totals = np.maximum(binades[kept, None], 1e-9)
        clear *= totals / np.maximum(clear.sum(axis=1, keepdims=True), totals)
        # What a binade holds beyond its clear parts is spread over all of them.
        weights = clear + np.maximum(totals - clear.sum(axis=1, keepdims=True), 0) / _PARTS
        yield values[kept].ravel(), weights.ravel()


def _scales(num_columns: int) -> Array:
    return np.asarray(np.repeat(_WEIGHTS, [1, _PARTS]) / math.sqrt(num_columns), dtype=np.float64)


def _places(values: Array) -> NDArray[np.intp]:
    """A size beyond the grid counts as its nearest end."""
    sizes = np.clip(np.abs(values), 2.0**_LOWEST_POWER, np.nextafter(2.0 ** (_LOWEST_POWER + _NUM_POWERS), 0))
    fractions, powers = np.frexp(sizes)
    binades = _NUM_POWERS + np.sign(values) * (powers - _LOWEST_POWER)
    return np.asarray(binades * _PARTS + np.floor((2 * fractions - 1) * _PARTS), dtype=np.intp)

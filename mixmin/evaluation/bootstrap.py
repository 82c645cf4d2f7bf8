"""A bootstrap over units. A resample is how often each unit was drawn, so statistics are matrix products."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from mixmin.errors import InputError

Array = NDArray[Any]
Statistic = Callable[[Array], dict[str, Array]]
"""From counts [units, resamples] to named values [..., resamples], with NaN where one is undefined."""

CONFIDENCE = 0.95
Z = 1.959964
RESAMPLES = 10_000
_TAILS = [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
# Counts of this many entries stay near the processor's cache.
_BLOCK_ENTRIES = 2**20


@dataclass(frozen=True)
class Estimate:
    """A statistic [...] and its resamples [..., resamples].

    The same units always get the same resamples, so `a - b` is the paired difference of two models.
    """

    value: Array
    resampled: Array

    def __getitem__(self, index: Any) -> Estimate:
        return Estimate(self.value[index], self.resampled[index])

    def __sub__(self, other: Estimate) -> Estimate:
        shared = min(self.resampled.shape[-1], other.resampled.shape[-1])
        return Estimate(
            self.value - other.value, self.resampled[..., :shared] - other.resampled[..., :shared]
        )

    def macro(self) -> Estimate:
        """The mean over the classes that are defined.

        A resample that misses all of a rare class's positives keeps that class's observed value, since
        dropping the class would change what is averaged.
        """
        defined = ~np.isnan(self.value)
        if not defined.any():
            return Estimate(np.array(np.nan), np.full(self.resampled.shape[-1], np.nan))
        value, resampled = self.value[defined], self.resampled[defined]
        filled = np.where(np.isnan(resampled), value[:, None], resampled)
        return Estimate(np.asarray(value.mean()), filled.mean(axis=0))

    def interval(self) -> tuple[Array, Array]:
        """The 95% percentile interval."""
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            low, high = np.nanquantile(self.resampled, _TAILS, axis=-1)
        return low, high

    def p_value(self) -> Array:
        """Two-sided, against a true value of 0."""
        below, above = (self.resampled <= 0).sum(axis=-1), (self.resampled >= 0).sum(axis=-1)
        defined = (~np.isnan(self.resampled)).sum(axis=-1)
        p = np.minimum(1, 2 * (np.minimum(below, above) + 1) / (defined + 1))
        return np.where(np.isnan(self.value), np.nan, p)

    def as_json(self) -> dict[str, float | None]:
        """Of a single value."""
        return with_interval(self.value, *self.interval())


def bootstrap(statistic: Statistic, num_units: int, resamples: int) -> dict[str, Estimate]:
    observed = statistic(np.ones((num_units, 1)))
    blocks = [statistic(counts) for counts in _counts(num_units, resamples)]
    return {
        name: Estimate(
            value[..., 0], np.concatenate([block[name] for block in blocks], axis=-1, dtype=np.float64)
        )
        for name, value in observed.items()
    }


def tally(bins: Array, owners: Array, shape: tuple[int, int], values: Array | None = None) -> Any:
    """A sparse [bins, units] of each unit's records in each bin. Times counts, it gives each bin's total."""
    entries = np.ones(len(bins), dtype=np.float32) if values is None else values
    return sparse.csr_array((entries, (bins, owners)), shape=shape)


def ratio(top: Array, bottom: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(bottom > 0, top / bottom, np.nan)


def owners_of(units: ArrayLike | None, num_records: int) -> tuple[Array, int]:
    """Each record's place among the distinct units, and their number. Without `units` each record is one."""
    if units is None:
        return np.arange(num_records), num_records
    if np.shape(units) != (num_records,):
        raise InputError(f"units must have one entry for each of the {num_records} records")
    distinct, owners = np.unique(units, return_inverse=True)
    return owners, len(distinct)


def with_interval(value: Any, low: Any, high: Any) -> dict[str, float | None]:
    return {"value": number(value), "low": number(low), "high": number(high)}


def number(value: Any) -> float | None:
    """JSON has no NaN, so what is undefined is null."""
    return float(value) if np.isfinite(value) else None


def _counts(num_units: int, resamples: int) -> Iterator[Array]:
    """One stream, so that fewer resamples are the first of more."""
    generator, block = np.random.default_rng(0), max(32, _BLOCK_ENTRIES // max(num_units, 4096))
    for start in range(0, resamples, block):
        draws = generator.integers(num_units, size=(block, num_units), dtype=np.int32)[: resamples - start]
        counts = np.array([np.bincount(drawn, minlength=num_units) for drawn in draws], dtype=np.float32)
        yield np.ascontiguousarray(counts.T)

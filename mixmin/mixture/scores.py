"""Log-likelihoods, read so that nothing in one record changes how another is read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array

from mixmin.errors import InputError

Array = NDArray[np.float64]
Likelihood = Literal["label", "sequence"]
"""What was scored: a label, which many sources explain about as well, or a text, which one explains best."""

# A likelihood this far below the best changes no sum, but would make subnormal numbers, which are slow.
_NEGLIGIBLE_NATS = -100


@dataclass(frozen=True)
class LazyScores:
    """[records, outputs, k] values that are computed for some records at a time, and never held whole."""

    length: int
    of_rows: Callable[[NDArray[np.intp]], Array]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, rows: slice | NDArray[np.intp] | NDArray[np.bool_]) -> Array:
        return self.of_rows(np.arange(self.length)[rows])


def blocks_of_units(units: ArrayLike, size: int) -> list[NDArray[np.intp]]:
    """The records in blocks of about `size`, with all of a unit's in one."""
    order = np.argsort(units, kind="stable")
    in_order = np.asarray(units)[order]
    return np.split(order, np.unique(np.searchsorted(in_order, in_order[::size]))[1:])


@dataclass(frozen=True, eq=False)
class Scores:
    """Each record's likelihood under each source, with a unit's records side by side."""

    relative: Array
    """[outputs, records, k]: the likelihood over that of the row's best source, so in [0, 1]."""
    shares: Array
    """[outputs, records, 1]: the record's share of its unit, or 0 where it prefers no source to another."""
    starts: NDArray[np.intp]
    """[units]: each unit's first record, in the order of the units' numbers."""

    @classmethod
    def read(cls, log_likelihoods: ArrayLike, units: ArrayLike, offered: NDArray[np.bool_]) -> Scores:
        """Read [records, outputs, k] values, of which only those `offered` ([outputs, k]) count."""
        values, units = np.asarray(log_likelihoods), np.asarray(units)
        if values.shape[1:] != offered.shape or units.shape != values.shape[:1]:
            raise InputError(
                f"expected log-likelihoods of shape [records, {offered.shape[0]}, {offered.shape[1]}] "
                "and one unit for each record"
            )
        values = zero_invalid_rows(np.where(offered, values, -np.inf)[np.argsort(units, kind="stable")])
        values = np.ascontiguousarray(values.transpose(1, 0, 2), dtype=np.float64)
        with np.errstate(over="ignore"):
            values -= values.max(axis=2, keepdims=True)
        values[values < _NEGLIGIBLE_NATS] = -np.inf
        relative = np.exp(values, out=values)
        informative = ((relative < 1) & offered[:, None]).any(axis=2, keepdims=True)
        sizes = np.unique(units, return_counts=True)[1]
        return cls(relative, informative / np.repeat(sizes, sizes)[:, None], np.cumsum(sizes) - sizes)

    def sum_by_unit(self, values: Array) -> Array:
        """From [outputs, records, ...] to [outputs, units, ...]."""
        if len(self.starts) == values.shape[1]:
            return values
        sums: Array = self._membership @ values.reshape(self.shares.size, -1)
        return sums.reshape(len(values), len(self.starts), *values.shape[2:])

    @cached_property
    def _membership(self) -> csr_array:
        """[outputs · units, outputs · records] of 0 and 1. It sums several times as fast as `reduceat`."""
        num_outputs, num_records, _ = self.shares.shape
        size = num_outputs * num_records
        starts = np.add.outer(num_records * np.arange(num_outputs), self.starts)
        return csr_array((np.ones(size), np.arange(size), np.append(starts, size)))


def unit_means(values: ArrayLike, units: ArrayLike) -> Array:
    """From [records, rows, columns] to [rows, units, columns]. NaN, or a size above 1, counts as 0."""
    values = np.asarray(values, dtype=np.float64)
    _, owners, sizes = np.unique(units, return_inverse=True, return_counts=True)
    shares = csr_array((1 / sizes[owners], (owners, np.arange(len(owners)))), shape=(len(sizes), len(owners)))
    return np.stack([shares @ np.where(np.abs(row) <= 1, row, 0.0) for row in values.transpose(1, 0, 2)])


def zero_invalid_rows(values: Array) -> Array:
    """Read a row with NaN, +inf or only -inf as an unknown label. Elsewhere -inf is a likelihood of 0."""
    return np.where(np.isfinite(values.max(axis=-1, keepdims=True)), values, 0.0)


def require_likelihood(likelihood: str) -> None:
    if likelihood not in get_args(Likelihood):
        raise InputError(f"likelihood must be 'label' or 'sequence', not {likelihood!r}")

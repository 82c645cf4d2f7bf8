"""Log-likelihoods, read so that nothing in one record changes how another is read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Likelihood = Literal["label", "sequence"]
"""What was scored: a label, which many sources explain about as well, or a text, which one explains best."""


@dataclass(frozen=True)
class Scores:
    """Each record's likelihood under each source, with a unit's records side by side."""

    relative: Array
    """[outputs, records, k]: the likelihood over that of the row's best source, so in [0, 1]."""
    best: Array
    """[outputs, records]: the log-likelihood of the row's best source."""
    informative: NDArray[np.bool_]
    """[outputs, records]: whether the row prefers any source to another."""
    sizes: NDArray[np.intp]
    """[units]: how many records each unit has, in the order of the units' numbers."""

    @classmethod
    def read(cls, log_likelihoods: ArrayLike, units: ArrayLike, offered: NDArray[np.bool_]) -> Scores:
        """Read [records, outputs, k] cells, of which only those `offered` ([outputs, k]) count.

        -inf is a likelihood of 0. A row with NaN, +inf or nothing but -inf is read as an unknown label.
        """
        cells, units = np.asarray(log_likelihoods, dtype=np.float64), np.asarray(units)
        if cells.shape[1:] != offered.shape or units.shape != cells.shape[:1]:
            raise ValueError(
                f"expected log-likelihoods of shape [records, {offered.shape[0]}, {offered.shape[1]}] "
                "and one unit for each record"
            )
        cells = np.ascontiguousarray(cells[np.argsort(units, kind="stable")].transpose(1, 0, 2))
        np.copyto(cells, -np.inf, where=~offered[:, None])
        best = cells.max(axis=2)
        unreadable = ~np.isfinite(best)
        cells[unreadable] = best[unreadable] = 0
        with np.errstate(over="ignore", under="ignore"):
            cells -= best[..., None]
            relative = np.exp(cells, out=cells)
        informative = ((relative < 1) & offered[:, None]).any(axis=2)
        return cls(relative, best, informative, np.unique(units, return_counts=True)[1])

    @property
    def record_shares(self) -> Array:
        """[records]: each record's share of its unit."""
        return np.repeat(1 / self.sizes, self.sizes)

    def sum_by_unit(self, values: Array) -> Array:
        """From [outputs, records, ...] to [outputs, units, ...]."""
        if len(self.sizes) == values.shape[1]:
            return values
        return np.add.reduceat(values, np.cumsum(self.sizes) - self.sizes, axis=1)


def require_likelihood(likelihood: str) -> None:
    if likelihood not in get_args(Likelihood):
        raise ValueError(f"likelihood must be 'label' or 'sequence', not {likelihood!r}")


def as_floats(values: Any, name: str) -> Array:
    """An array from a list, an array or a tensor. The error never quotes a value, which may be private."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().double()
        return np.asarray(values.numpy())
    try:
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a rectangular array of numbers") from None


def as_cells(log_likelihoods: Any) -> tuple[Array, tuple[int, ...]]:
    """A user's log-likelihoods as [records, outputs, k], and the shape of the weights that they expect."""
    cells = as_floats(log_likelihoods, "log_likelihoods")
    if cells.ndim not in (2, 3) or 0 in cells.shape[1:]:
        raise ValueError("log_likelihoods must be [records, k] or [records, outputs, k], with k at least 1")
    return (cells if cells.ndim == 3 else cells[:, None]), cells.shape[1:]


def number_units(units: Any, num_records: int) -> NDArray[np.intp]:
    """An integer for each record, equal where the ids are. Without ids, each record is a unit."""
    if units is None:
        return np.arange(num_records)
    # Ids stay Python objects: in one array, a single float or string would change how all others are read.
    ids = np.asarray(units.tolist() if hasattr(units, "tolist") else units, dtype=object)
    if ids.shape != (num_records,):
        raise ValueError("units must hold one id for each record")
    numbers: dict[object, int] = {}
    # NaN differs from itself, which would make each record of such a unit count in full.
    return np.array([numbers.setdefault(one if one == one else None, len(numbers)) for one in ids], np.intp)

"""From what a user passes (lists, arrays, tensors, ids of any kind) to arrays."""

from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from mixmin.errors import InputError
from mixmin.mixture.scores import Array


def as_floats(values: object, name: str) -> Array:
    """An array from a list, an array or a tensor. The error never quotes a value, which may be private."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().double().numpy()
    try:
        with np.errstate(all="ignore"):
            return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{name} must be a rectangular array of numbers") from None


def as_number(value: float, name: str) -> float:
    """A setting as a float. Settings are public, so the error may quote it."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{name} must be a number, not {value!r}") from None


def as_log_likelihoods(log_likelihoods: object) -> tuple[Array, tuple[int, ...]]:
    """A user's log-likelihoods as [records, outputs, k], and the shape of the weights that they expect."""
    values = as_floats(log_likelihoods, "log_likelihoods")
    if values.ndim not in (2, 3) or 0 in values.shape[1:]:
        raise InputError("log_likelihoods must be [records, k] or [records, outputs, k], with k at least 1")
    return (values if values.ndim == 3 else values[:, None]), values.shape[1:]


def unit_indices_of(units: object, num_records: int) -> NDArray[np.intp]:
    """An integer for each record, equal where the ids are. Without ids, each record is a unit."""
    if units is None:
        return np.arange(num_records)
    # Ids stay Python objects: in one array, a single float or string would change how all others are read.
    ids = np.asarray(units.tolist() if hasattr(units, "tolist") else units, dtype=object)
    if ids.shape != (num_records,) or not all(isinstance(one, Hashable) for one in ids):
        raise InputError("units must hold one id for each record")
    indices: dict[object, int] = {}
    return np.array([indices.setdefault(_comparable(one), len(indices)) for one in ids], np.intp)


def _comparable(unit_id: object) -> object:
    """NaN and pandas' NA do not equal themselves, so each of their records would count as a unit in full."""
    equal: object = unit_id == unit_id
    return unit_id if equal is True or equal is np.True_ else None

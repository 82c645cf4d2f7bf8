"""X and y as one table."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from sklearn.exceptions import DataConversionWarning

from mixmin.errors import InputError, PrivacyRefusal

Keys = dict[str, Any]

_SEPARATOR = re.compile(r"[\W_]")
_FEWEST_FLAGGED = 3


def has_names(X: Any) -> bool:
    """As the frames of pandas, polars and Arrow do."""
    return isinstance(X, pd.DataFrame) or (hasattr(X, "to_pandas") and hasattr(X, "columns"))


def one_column(y: Any) -> Any:
    cells = np.asarray(y, dtype=object)
    if cells.ndim != 2 or cells.shape[1] != 1:
        return cells
    warnings.warn(
        "A column-vector y was passed when a 1d array was expected", DataConversionWarning, stacklevel=4
    )
    return cells[:, 0]


def as_frame(X: Any, names: Sequence[str] = (), who: str = "the model") -> pd.DataFrame:
    """An array's columns are `names`, or x0, x1 and so on. A list's cells keep their own types."""
    if has_names(X):
        return (X if isinstance(X, pd.DataFrame) else X.to_pandas()).rename(columns=str)
    X = X.toarray() if sparse.issparse(X) else X
    cells = X if isinstance(X, np.ndarray) else np.asarray(X, dtype=object)
    # These are the words that scikit-learn's users know.
    if cells.ndim != 2:
        raise InputError("X must be a DataFrame or an array of [rows, columns]. Reshape your data")
    if names and cells.shape[1] != len(names):
        raise InputError(
            f"X has {cells.shape[1]} features, but {who} is expecting {len(names)} features as input"
        )
    if not cells.size:
        raise InputError(
            f"X has {cells.shape[1]} feature(s) (shape={cells.shape}) while a minimum of 1 is required."
        )
    if cells.dtype.kind == "c":
        raise InputError("Complex data not supported")
    return pd.DataFrame(cells, columns=list(names) or [f"x{index}" for index in range(cells.shape[1])])


def joined(frame: pd.DataFrame, columns: Keys, what: str) -> pd.DataFrame:
    """By position, as scikit-learn pairs X and y."""
    arrays = {name: np.asarray(values, dtype=object) for name, values in columns.items()}
    if any(values.shape != (len(frame),) for values in arrays.values()):
        raise InputError(f"{what} must have one entry for each of X's {len(frame):,} rows")
    return frame.assign(**arrays)


def require_no_dummies(inputs: pd.DataFrame) -> None:
    """Columns' names are published, and `get_dummies` makes one for each value that private rows hold.

    Its columns share a prefix and exclude each other. One that stands alone, as after `drop_first`, gives
    somebody away only if it marks next to nobody else.
    """
    families: dict[str, list[NDArray[np.bool_]]] = {}
    for name, cells in inputs.items():
        if not str(name).isdigit() and cells.dropna().isin([0, 1, True, False]).all():
            flags = cells.isin([1, True]).to_numpy()
            if 0 < flags.sum() < _FEWEST_FLAGGED:
                raise _named_by_private_rows(f"the column {name!r} of X marks next to no rows")
            for separator in _SEPARATOR.finditer(str(name)) if flags.any() else ():
                families.setdefault(str(name)[: separator.end()], []).append(flags)
    for prefix, members in families.items():
        if len(members) > 1 and np.sum(members, axis=0).max() == 1:
            raise _named_by_private_rows(f"the columns {prefix}* of X exclude each other")


def _named_by_private_rows(finding: str) -> PrivacyRefusal:
    return PrivacyRefusal(
        f"{finding}, as after get_dummies, so a name that is published may be a private row's value. Pass "
        "the column as it was, with columns={NAME: {'categories': [...]}, ...}. If the names were fixed "
        "without looking at these rows, list them in `columns`"
    )

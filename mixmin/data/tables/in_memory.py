"""A DataFrame or a `datasets.Dataset`. Each cell is read by itself, as a file's is, whatever its dtype."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mixmin.config.in_memory import InMemory, is_instance
from mixmin.data.tables.arrow import rows_of_batches
from mixmin.data.tables.row import Row, require_distinct_columns
from mixmin.errors import InputError, explained

_ROWS_AT_ONCE = 1024
_PLAIN = (str, bytes, int, float, bool, type(None))


def rows_in_memory(table: InMemory) -> Iterator[Row]:
    """File names in its cells start from the working directory."""
    if is_instance(table.value, "pandas", "DataFrame"):
        return _frame_rows(table.value, table)
    if table.value.format["type"] == "custom":
        raise InputError(f"{table} has a transform, which would be passed over; apply it with `map`")
    batches = table.value.with_format("arrow").iter(_ROWS_AT_ONCE)
    return rows_of_batches(batches, table.value.features.arrow_schema, table, Path.cwd())


def contents_digest(table: InMemory) -> str:
    """A cache key. Unlike a file, a table in memory has no time of change."""
    whole = hashlib.sha256()
    for row in rows_in_memory(table):
        whole.update(ascii([(name, row.read(name, repr)) for name in row.cells]).encode())
    return whole.hexdigest()


def _frame_rows(frame: Any, origin: str) -> Iterator[Row]:
    # An index with a name was a column, such as the ids after `set_index`.
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    names, folder = [str(name) for name in frame.columns], Path.cwd()
    require_distinct_columns(names, origin)
    for start in range(0, len(frame), _ROWS_AT_ONCE):
        columns = []
        for name, column in frame.iloc[start : start + _ROWS_AT_ONCE].items():
            with explained(f"{origin}: the column {name!r} cannot be read"):
                columns.append(_cells(column))
        for number, cells in enumerate(zip(*columns, strict=True), start=start + 1):
            yield Row(dict(zip(names, cells, strict=True)), f"{origin}, row {number}", folder)


def _cells(column: Any) -> list[object]:
    """None for every kind of missing value. A float32's 0.1 is the 0.1 that a file of it would hold."""
    values = column
    if column.dtype.kind == "f" and (size := getattr(column.dtype, "itemsize", 8)) < 8:
        values = column.to_numpy(f"f{size}", na_value=np.nan).astype(str).astype(float)
    pairs = zip(values.tolist(), column.isna().tolist(), strict=True)
    return [None if is_missing else _plain(value) for value, is_missing in pairs]


def _plain(value: object) -> object:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Image.Image) or (isinstance(value, np.ndarray) and value.ndim > 1):
        return _image_file(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Path):
        return str(value)
    return [_plain(item) for item in value] if isinstance(value, list | tuple | set) else value


def _image_file(image: Image.Image | np.ndarray) -> bytes:
    file = io.BytesIO()
    if isinstance(image, np.ndarray):
        np.save(file, image, allow_pickle=False)
    else:
        image.save(file, "TIFF")  # It holds every mode without loss.
    return file.getvalue()

"""A DataFrame or a `datasets.Dataset`. Each cell is read by itself, as a file's is, whatever its dtype."""

from __future__ import annotations

import hashlib
import io
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mixmin.config.in_memory import InMemory, is_instance
from mixmin.data.tables.arrow import rows_of_batches
from mixmin.data.tables.row import Row, Unread, repeated_column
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
        whole.update(
            ascii(
                [(name, row.read(name, repr)) for name in row.cells if not _is_repeated(table, row, name)]
            ).encode()
        )
    return whole.hexdigest()


def _is_repeated(table: InMemory, row: Row, name: str) -> bool:
    return isinstance(row.cells[name], Unread) and is_instance(table.value, "pandas", "DataFrame")


def frame_columns(frame: Any) -> dict[str, Any]:
    """By name, each column as a Series, or as `Unread` if the name is repeated."""
    # An index with a name was a column, such as the ids after `set_index`.
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    counts = Counter(str(name).strip() for name in frame.columns)
    dense = ((name, one.sparse.to_dense() if hasattr(one, "sparse") else one) for name, one in frame.items())
    return {
        str(name): column if (count := counts[str(name).strip()]) == 1 else repeated_column(count)
        for name, column in dense
    }


def _frame_rows(frame: Any, origin: str) -> Iterator[Row]:
    columns, folder = frame_columns(frame), Path.cwd()
    for start in range(0, len(frame), _ROWS_AT_ONCE):
        part = slice(start, min(start + _ROWS_AT_ONCE, len(frame)))
        own = [
            [column] * (part.stop - start)
            if isinstance(column, Unread)
            else cells_of(column.iloc[part], origin)
            for column in columns.values()
        ]
        for number, cells in enumerate(zip(*own, strict=True), start=start + 1):
            yield Row(dict(zip(columns, cells, strict=True)), f"{origin}, row {number}", folder)


def cells_of(column: Any, origin: str) -> list[object]:
    """None for every kind of missing value. A float32's 0.1 is the 0.1 that a file of it would hold."""
    with explained(f"{origin}: the column {column.name!r} cannot be read"):
        values = column
        if column.dtype.kind == "f" and (size := getattr(column.dtype, "itemsize", 8)) < 8:
            values = column.to_numpy(f"f{size}", na_value=np.nan).astype(str).astype(float)
        pairs = zip(values.tolist(), column.isna().tolist(), strict=True)
        return [None if is_missing else _plain(value) for value, is_missing in pairs]


def _plain(value: object) -> object:
    if type(value) in _PLAIN:
        return value
    if is_instance(value, "PIL.Image", "Image") or (isinstance(value, np.ndarray) and value.ndim > 1):
        return _image_file(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Path):
        return str(value)
    return [_plain(item) for item in value] if isinstance(value, list | tuple | set) else value


def _image_file(image: Any) -> bytes:
    file = io.BytesIO()
    if isinstance(image, np.ndarray):
        np.save(file, image, allow_pickle=False)
    else:
        image.save(file, "TIFF")  # It holds every mode without loss.
    return file.getvalue()

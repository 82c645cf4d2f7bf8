"""A table's header, without any of its rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import pyarrow.parquet

from mixmin.config.data import Data
from mixmin.data.cells import text
from mixmin.data.lines import format_suffix
from mixmin.data.tables.delimited import read_delimited
from mixmin.data.tables.excel import read_excel
from mixmin.data.tables.readers import TABLE_READERS
from mixmin.data.tables.row import Row, require_distinct_columns
from mixmin.errors import InputError, explained


def read_header(path: Path) -> list[str]:
    """JSON Lines has none, so the keys of its first line stand for it."""
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    if format_suffix(path) == ".parquet":
        with explained(f"cannot read {path} as Parquet"):
            names = pyarrow.parquet.read_schema(path).names
    else:
        reader = TABLE_READERS.get(format_suffix(path), read_delimited)
        if reader in (read_delimited, read_excel):
            reader = partial(reader, rows=_only_the_header)
        names = next((list(row.cells) for row in reader(path, Data(path=str(path)), [])), [])
    require_distinct_columns(names, str(path))
    return [text(name) for name in names if text(name)]


def _only_the_header(
    grid: Iterator[tuple[str, Sequence[object]]], folder: Path, *, ragged: bool
) -> Iterator[Row]:
    location, names = next(grid)
    require_distinct_columns(map(text, names), location)
    yield Row(dict.fromkeys(map(text, names)), location, folder)

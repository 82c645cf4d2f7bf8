"""Many rows at once, column by column, so that a cell which recurs is parsed once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from numpy.typing import NDArray

from mixmin.config.data import Data
from mixmin.config.in_memory import InMemory, is_instance
from mixmin.data.disk_array import Indices
from mixmin.data.tables.arrow import class_names_of, named
from mixmin.data.tables.in_memory import cells_of, frame_columns
from mixmin.data.tables.readers import TABLE_READERS, Formats, read_rows
from mixmin.data.tables.row import Column, Row, Value
from mixmin.data.tables.values import LARGEST
from mixmin.errors import InputError, explained

_ROWS_AT_ONCE = 8192
_UNUSED = 2**62
_JOINED = (str, int, float, bool, type(None))

Distinct = tuple[list[Any], Indices]
"""Different cells, and for each row the place of its own among them."""


@dataclass(frozen=True)
class Block(Row):
    """Its `cells` are only the names of its columns."""

    rows: Indices
    fetch: Callable[[Column], Distinct]
    locate: Callable[[int], str]
    typed: Callable[[Column], NDArray[Any] | None] = lambda column: None
    """All of a column at once, if its type holds only numbers."""

    def numbers(self, column: Column) -> NDArray[np.float64] | None:
        """Exactly what `read_cell` makes of each cell, or None if they must be parsed one by one."""
        if (typed := self.typed(column)) is None:
            return None
        values = typed[self.rows].astype(np.float64, copy=False)
        return np.asarray(values.clip(-LARGEST, LARGEST) + 0.0)

    def select(self, chosen: Any) -> Block:
        return replace(self, rows=self.rows[chosen])

    def column(self, column: Column, parse: Callable[[object], Value]) -> tuple[list[Value], Indices]:
        """Parse each different cell by itself. A complaint names the first row that has the cell."""
        name, cells, first, places = self._distinct(column)
        values = [None] * len(cells)
        for place in np.argsort(first).tolist():
            try:
                values[place] = parse(cells[place])  # type: ignore[call-overload]
            except InputError as error:
                raise InputError(f"{self.locate(first[place])}, column {name!r}: {error}") from error
        return values, places  # type: ignore[return-value]

    def distinct_rows(self, columns: Sequence[Column]) -> tuple[Iterator[Row], Indices]:
        """The different rows that these columns make, and for each row the place of its own among them."""
        found = [self._distinct(column) for column in columns]
        patterns = np.zeros(len(self.rows), dtype=np.int64)
        for _, cells, _, places in found:
            _, first, patterns = np.unique(patterns * len(cells) + places, True, True)
        order = np.argsort(first)
        rows = (
            Row(
                {name: cells[at[row]] for name, cells, _, at in found},
                self.locate(self.rows[row]),
                self.folder,
            )
            for row in first[order].tolist()
        )
        return rows, np.argsort(order)[patterns]

    def _fitting(self, column: Column) -> Sequence[str]:
        """Rows of two files may each spell a name in their own way. `fetch` refuses a row that has both."""
        return super()._fitting(column)[:1]

    def _distinct(self, column: Column) -> tuple[str, list[Any], Indices, Indices]:
        name = self.read(column, str)
        cells, places = self.fetch(column)
        places, first = places[self.rows], np.full(len(cells), _UNUSED)
        np.minimum.at(first, places, self.rows)
        is_used = first != _UNUSED
        return name, list(compress(cells, is_used.tolist())), first[is_used], (is_used.cumsum() - 1)[places]


def read_blocks(spec: Data, columns: Sequence[Column], cache: Path) -> Iterator[Block]:
    if isinstance(spec.path, InMemory) and is_instance(spec.path.value, "pandas", "DataFrame"):
        yield frame_block(frame_columns(spec.path.value), len(spec.path.value), spec.path)
        return
    formats = Formats(tables=TABLE_READERS | {".parquet": _parquet_blocks})
    for are_blocks, rows in groupby(read_rows(spec, columns, cache, formats), lambda one: type(one) is Block):
        if are_blocks:
            yield from rows  # type: ignore[misc]
        while some := list(islice(rows, _ROWS_AT_ONCE)):
            yield _block_of(some)


def frame_block(columns: Mapping[str, Any], size: int, origin: str) -> Block:
    names = Row(columns, origin, Path.cwd())

    def fetch(column: Column) -> Distinct:
        series = names.read(column, _same)
        if series.dtype == object or series.dtype.kind == "f":
            return _distinct(cells_of(series, origin))
        places, distinct = series.factorize(use_na_sentinel=False)
        return cells_of(distinct.to_series(name=series.name), origin), places

    def typed(column: Column) -> NDArray[Any] | None:
        """A long number in single precision is read as a file would show it."""
        series = names.read(column, _same)
        if series.dtype.kind not in "biuf" or (series.dtype.kind == "f" and series.dtype.itemsize < 4):
            return None
        values: NDArray[Any] = series.to_numpy(np.float64, na_value=np.nan)
        if series.dtype.kind == "f" and series.dtype.itemsize < 8:
            long = np.abs(values) >= 2**24
            values[long] = values[long].astype(np.float32).astype(str).astype(np.float64)
        return values

    header = {name: name for name in columns}
    return Block(
        header, origin, names.folder, np.arange(size), fetch, lambda at: f"{origin}, row {at + 1}", typed
    )


def _block_of(rows: list[Row]) -> Block:
    def fetch(column: Column) -> Distinct:
        """A row without the column has an empty cell, as in JSON Lines."""
        return _distinct([row.read(column, _same) if row.has(column) else None for row in rows])

    names = {name: name for header in dict.fromkeys(tuple(row.cells) for row in rows) for name in header}
    first = rows[0]
    return Block(
        names, first.location, first.folder, np.arange(len(rows)), fetch, lambda at: rows[at].location
    )


def _same(cell: Any) -> Any:
    return cell


def _distinct(cells: list[Any]) -> Distinct:
    """Python takes 1, 1.0 and True for one key, and they are not one id."""
    first: dict[object, int] = {}
    places = [
        first.setdefault((type(cell), cell), at) if type(cell) in _JOINED else at
        for at, cell in enumerate(cells)
    ]
    return cells, np.array(places, dtype=np.int64)


def _parquet_blocks(path: Path, spec: Data, columns: Sequence[Column]) -> Iterator[Block]:
    with explained(f"cannot read {path} as Parquet"):
        file = pyarrow.parquet.ParquetFile(path)
        header, class_names = file.schema_arrow.names, class_names_of(file.schema_arrow)
    names = Row({name: name for name in header}, str(path), path.parent)

    def fetch(group: int, column: Column) -> Distinct:
        name = names.read(column, str)
        with explained(f"{path}: the column {name!r} cannot be read"):
            cells, places = _encoded(file.read_row_group(group, [name], use_threads=False).column(name))
        return [named(cell, class_names[name]) for cell in cells] if name in class_names else cells, places

    def typed(group: int, column: Column) -> NDArray[Any] | None:
        name = names.read(column, str)
        if header.count(name) > 1 or name in class_names:
            return None
        kind = file.schema_arrow.field(name).type
        if not (pyarrow.types.is_integer(kind) or kind in (pyarrow.float32(), pyarrow.float64())):
            return None
        with explained(f"{path}: the column {name!r} cannot be read"):
            return np.asarray(file.read_row_group(group, [name], use_threads=False).column(name))

    def locate(start: int, at: int) -> str:
        return f"{path}, row {start + at + 1}"

    start = 0
    for group in range(file.num_row_groups):
        size = file.metadata.row_group(group).num_rows
        own = np.arange(size), partial(fetch, group), partial(locate, start), partial(typed, group)
        yield Block(names.cells, names.location, names.folder, *own)
        start += size


def _encoded(column: pyarrow.ChunkedArray) -> Distinct:
    if pyarrow.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pyarrow.types.is_nested(column.type) or column.null_count == len(column):
        return column.to_pylist(), np.arange(len(column))
    encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy().astype(np.int64)

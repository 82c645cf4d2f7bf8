"""What every reader yields."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from mixmin.data.cells import folded
from mixmin.errors import InputError, suggest

Value = TypeVar("Value")
Column = str | tuple[str, ...]
"""A column's name, or several names of which the first that is there counts."""


@dataclass(frozen=True)
class Row:
    cells: Mapping[str, object]
    location: str
    """The file and the row, for messages."""
    folder: Path
    """Where relative file names start."""

    def read(self, column: Column, parse: Callable[[object], Value]) -> Value:
        """Parse one cell. A complaint about it gains the file, the row and the column."""
        name = _find(tuple(self.cells), column)
        if name is None:
            wanted = spellings(column)[0]
            raise InputError(f"{self.location}: there is no column {wanted!r}; {suggest(wanted, self.cells)}")
        try:
            return parse(self.cells[name])
        except InputError as error:
            raise type(error)(f"{self.location}, column {name!r}: {error}") from error

    def has(self, column: Column) -> bool:
        return _find(tuple(self.cells), column) is not None

    def with_defaults(self, cells: Mapping[str, object]) -> Row:
        """Add the columns that the row does not have already."""
        header = tuple(self.cells)
        added = {name: cell for name, cell in cells.items() if _find(header, name) is None}
        return Row({**self.cells, **added}, self.location, self.folder)

    def with_cells(self, cells: Mapping[str, object]) -> Row:
        """Replace columns, however the row spells them, or add them."""
        header = tuple(self.cells)
        changed = {_find(header, name) or name: cell for name, cell in cells.items()}
        return Row({**self.cells, **changed}, self.location, self.folder)

    def matches(self, wanted: Mapping[str, Iterable[str]]) -> bool:
        return all(self.read(column, folded) in map(folded, values) for column, values in wanted.items())


def spellings(column: Column) -> tuple[str, ...]:
    return (column,) if isinstance(column, str) else column


def require_distinct_columns(header: Iterable[str], location: str) -> None:
    for name, count in Counter(name.strip() for name in header).items():
        if name and count > 1:
            raise InputError(f"{location}: {count} columns are named {name!r}")


@lru_cache(maxsize=4096)
def _find(header: tuple[str, ...], column: Column) -> str | None:
    for spelling in spellings(column):
        if spelling in header:
            return spelling
        for name in header:
            if folded(name) == folded(spelling):
                return name
    return None

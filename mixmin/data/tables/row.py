"""What every reader yields."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from mixmin.data.cells import folded
from mixmin.errors import InputError, suggest

Value = TypeVar("Value")
Column = str | tuple[str, ...]
"""A column's name, or several names of which the first that is there counts."""


class Unread(NamedTuple):
    """A cell that is fetched only if it is asked for, so that a column which nobody uses cannot fail."""

    fetch: Callable[[int], object]
    position: int


@dataclass(frozen=True)
class Row:
    cells: Mapping[str, object]
    """Take values through `read`, since a cell may be `Unread`."""
    location: str
    """The file and the row, for messages."""
    folder: Path
    """Where relative file names start."""

    def read(self, column: Column, parse: Callable[[object], Value]) -> Value:
        """Parse one cell. A complaint about it gains the file, the row and the column."""
        names, wanted = self._fitting(column), spellings(column)[0]
        if not names:
            raise InputError(f"{self.location}: there is no column {wanted!r}; {suggest(wanted, self.cells)}")
        if len(names) > 1:
            raise InputError(
                f"{self.location}: {wanted!r} could be the column {' or '.join(map(repr, names))}; spell it "
                "exactly as the one that is meant, or rename the other"
            )
        name = names[0]
        try:
            cell = self.cells[name]
            return parse(cell.fetch(cell.position) if isinstance(cell, Unread) else cell)
        except InputError as error:
            raise type(error)(f"{self.location}, column {name!r}: {error}") from error

    def has(self, column: Column) -> bool:
        return bool(self._fitting(column))

    def with_defaults(self, cells: Mapping[str, object]) -> Row:
        """Add the columns that the row does not have already."""
        added = {name: cell for name, cell in cells.items() if not self.has(name)}
        return Row({**self.cells, **added}, self.location, self.folder)

    def with_cells(self, cells: Mapping[str, object]) -> Row:
        """Replace columns, however the row spells them, or add them."""
        changed = {(*self._fitting(name), name)[0]: cell for name, cell in cells.items()}
        return Row({**self.cells, **changed}, self.location, self.folder)

    def matches(self, wanted: Mapping[str, frozenset[str]]) -> bool:
        """`wanted` comes from `folded_filter`."""
        return all(self.read(column, folded) in values for column, values in wanted.items())

    def _fitting(self, column: Column) -> Sequence[str]:
        """The column that is spelt exactly so, or else all that are spelt nearly so."""
        for spelling in spellings(column):
            if spelling in self.cells:
                return (spelling,)
            if names := self._names.get(folded(spelling)):
                return names
        return ()

    @cached_property
    def _names(self) -> Mapping[str, Sequence[str]]:
        return _by_folded_name(tuple(self.cells))


def spellings(column: Column) -> tuple[str, ...]:
    return (column,) if isinstance(column, str) else column


def repeated_column(count: int) -> Unread:
    """In place of the cells of columns that share a name, which matters only if one is used."""

    def refuse(_: int) -> object:
        raise InputError(f"{count} columns have this name; rename those that are not meant")

    return Unread(refuse, 0)


@lru_cache(maxsize=64)
def _by_folded_name(header: tuple[str, ...]) -> Mapping[str, Sequence[str]]:
    names: dict[str, list[str]] = {}
    for name in header:
        names.setdefault(folded(name), []).append(name)
    return names

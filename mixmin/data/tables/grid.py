"""What CSV files and spreadsheets share: titles, then a header, then rows, some of them empty."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from mixmin.data.cells import TOTALS, folded, text
from mixmin.data.tables.row import Column, Row, repeated_column, spellings
from mixmin.errors import InputError

_RULE, _ROW_COUNT = re.compile(r"-+"), re.compile(r"\(\d+ rows?( affected)?\)")
MAX_TITLE_ROWS = 50

Rows = Callable[..., Iterator[Row]]
"""`grid_rows`, or a function that takes the same arguments."""


def header_fit(cells: Sequence[object], columns: Sequence[Column]) -> tuple[int, bool]:
    """How many of `columns` a row names and, to tell it from a title, whether it has several cells."""
    names = set(map(folded, cells)) - {""}
    found = sum(any(folded(spelling) in names for spelling in spellings(column)) for column in columns)
    return found, len(names) > 1


def find_header(fits: Mapping[int, tuple[int, bool]], origin: str) -> int:
    """The first row that fits best. No row of data takes the place of a header that has all the columns."""
    best = max(fits, key=fits.__getitem__)
    first = min(index for index, (found, _) in fits.items() if found == fits[best][0])
    if first < best and fits[best][0]:
        raise InputError(
            f"{origin}: row {first + 1} or row {best + 1} could be the header; remove the titles above the "
            "header, or give the table a second column"
        )
    return best


def grid_rows(grid: Iterator[tuple[str, Sequence[object]]], folder: Path, *, ragged: bool) -> Iterator[Row]:
    """`grid` has each row's location and cells, from the header on. With `ragged`, rows may stop short."""
    location, written = next(grid)
    header = [text(name) for name in written]
    repeated = {name: repeated_column(count) for name, count in Counter(header).items() if name and count > 1}
    named = max((index + 1 for index, name in enumerate(header) if name), default=0)
    last: Sequence[object] = ()
    for at, cells in grid:
        # Files that were joined end to end repeat their header.
        if not any(map(_is_filled, cells)) or cells == written or is_decoration(cells, named):
            continue
        if ragged:
            cells = [*cells, *[""] * (named - len(cells))]
        elif len(cells) < named or any(map(_is_filled, cells[len(header) :])):
            raise InputError(f"{at}: the header has {named} columns and this row has {len(cells)}")
        location, last = at, cells
        yield Row(dict(zip(header, cells, strict=False)) | repeated, at, folder)
    if last and TOTALS.fullmatch(text(last[0])) and not all(map(_is_filled, last[:named])):
        raise InputError(f"{location}: this row holds totals of the others; take it out")


def is_decoration(cells: Sequence[object], width: int) -> bool:
    """A database's client draws a line under the header, and counts the rows at the end."""
    first = cells[0] if cells and isinstance(cells[0], str) else ""
    if first.startswith("(") and width > 1:
        return bool(_ROW_COUNT.fullmatch(first)) and not any(map(_is_filled, cells[1:]))
    return (
        first.startswith("-")
        and width > 1
        and bool(_RULE.fullmatch("".join(map(text, cells))))
        and any(len(text(cell)) > 1 for cell in cells)
    )


def _is_filled(cell: object) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None

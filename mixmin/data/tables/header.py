"""A table's header. It goes into a config, so no row's cells may pass for it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow.parquet

from mixmin.config.data import Data
from mixmin.data.cells import text
from mixmin.data.lines import format_suffix
from mixmin.data.tables.delimited import read_delimited
from mixmin.data.tables.excel import read_excel
from mixmin.data.tables.foreign import unknown_format
from mixmin.data.tables.grid import is_decoration
from mixmin.data.tables.readers import TABLE_READERS
from mixmin.data.tables.row import Row
from mixmin.errors import InputError, explained

_READERS = TABLE_READERS | {".txt": read_delimited}
_ROWS_COMPARED = 200
# A number, a date, a time or an address.
_VALUE = re.compile(r"(?i)[-+<>$€£(]?[.,]?\d[\d\s.,:/'%)tez+-]*|\S+@\S+\.\w+")


def read_header(path: Path) -> list[str]:
    """JSON Lines has none, so the keys of its first line stand for it. A repeated name is left out."""
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    if (reader := _READERS.get(format_suffix(path))) is None:
        raise unknown_format(path, "a table", TABLE_READERS)
    if format_suffix(path) == ".parquet":
        with explained(f"cannot read {path} as Parquet"):
            names = pyarrow.parquet.read_schema(path).names
    else:
        if reader in (read_delimited, read_excel):
            reader = partial(reader, rows=_only_the_header)
        cells = next((row.cells for row in reader(path, Data(path=str(path)), [])), {})
        if cells and all(isinstance(cell, dict | list) for cell in cells.values()):
            raise InputError(f"{path}: its keys may be ids and not columns; give one JSON object a row")
        names = list(cells)
    return [name for name, count in Counter(map(text, names)).items() if name and count == 1]


def _only_the_header(
    grid: Iterator[tuple[str, Sequence[object]]], folder: Path, *, ragged: bool
) -> Iterator[Row]:
    location, written = next(grid)
    names = list(map(text, written))
    below = []
    # A damaged row is for `check` to report.
    with suppress(InputError):
        for _, cells in islice(grid, _ROWS_COMPARED):
            if (row := list(map(text, cells))) != names and not is_decoration(row, len(names)):
                below.append(row)
    if cause := _why_no_header(names, below):
        raise InputError(
            f"{location} does not look like a header, since {cause}; begin the table with its columns' "
            "names, or leave out --from and list them yourself"
        )
    yield Row({name: None for name, count in Counter(names).items() if count == 1}, location, folder)


def _why_no_header(names: list[str], below: list[list[str]]) -> str | None:
    numbers = [name for name in names if _VALUE.fullmatch(name)]
    # pandas numbers the columns that have no names.
    are_positions = len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))
    if numbers and not are_positions:
        return f"cell {names.index(numbers[0]) + 1} is a number, a date or an address"
    for at, name in enumerate(names):
        if name and name not in numbers and _form(name) in {_form(row[at]) for row in below if at < len(row)}:
            return f"cell {at + 1} is like those below it"
    width = max((at + 1 for at, name in enumerate(names) if name), default=0)
    return "later rows have more cells" if any(any(row[width:]) for row in below) else None


def _form(cell: str) -> str:
    """The same for p7 and p12, and for two hashes."""
    return re.sub(r"(?i)[\da-f-]{16,}|\d+", "0", cell)

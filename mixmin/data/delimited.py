"""CSV and its kin. Cells stay text: with guessed types, one row could change how the rest is read."""

from __future__ import annotations

import csv
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from mixmin.config.data import Data
from mixmin.data.grid import MAX_TITLE_ROWS, grid_rows, header_fit
from mixmin.data.lines import MAX_LINE_CHARACTERS, read_lines
from mixmin.data.row import Column, Row
from mixmin.errors import InputError

_DELIMITERS = ",;\t|"


def read_delimited(path: Path, spec: Data, columns: Sequence[Column]) -> Iterator[Row]:
    """The header is the first line that names the most of `columns`, and it settles the delimiter."""
    lines = read_lines(path)
    head = list(islice(lines, MAX_TITLE_ROWS))
    if not any(line.strip() for line in head):
        raise InputError(f"{path} is empty")
    if head[0].startswith(("PK\x03\x04", "PAR1")):
        raise InputError(f"{path} is no text file; give it the ending of what it is, .xlsx or .parquet")
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    titles, delimiter = _find_header(head, columns)
    reader = csv.reader(chain(head[titles:], lines), delimiter=delimiter, skipinitialspace=True, strict=True)

    def placed() -> Iterator[tuple[str, list[str]]]:
        line = titles + 1
        try:
            for cells in reader:
                yield f"{path}, line {line}", cells
                line = titles + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: a quote is misplaced or never closed ({error})"
            ) from error

    yield from grid_rows(placed(), path.parent, ragged=False)


def _find_header(head: list[str], columns: Sequence[Column]) -> tuple[int, str]:
    def fit(candidate: tuple[int, str]) -> tuple[int, bool, int, int]:
        index, delimiter = candidate
        names = next(csv.reader([head[index]], delimiter=delimiter, skipinitialspace=True))
        return *header_fit(names, columns), -index, len(names)

    filled = (index for index, line in enumerate(head) if line.strip())
    return max(((index, delimiter) for index in filled for delimiter in _DELIMITERS), key=fit)

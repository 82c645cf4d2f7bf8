"""CSV and its kin. Cells stay text: with guessed types, one row could change how the rest is read."""

from __future__ import annotations

import csv
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from mixmin.data.cells import folded
from mixmin.data.lines import MAX_LINE_CHARACTERS, read_lines
from mixmin.data.row import Column, Row, require_distinct_columns, spellings
from mixmin.errors import InputError

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 50


def read_delimited(path: Path, columns: Sequence[Column]) -> Iterator[Row]:
    """The header is the first line that names the most of `columns`, and it settles the delimiter."""
    lines = read_lines(path)
    head = list(islice(lines, _MAX_TITLE_LINES))
    if not any(line.strip() for line in head):
        raise InputError(f"{path} is empty")
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    titles, delimiter = _find_header(head, columns)
    reader = csv.reader(chain(head[titles:], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = titles + 1
    try:
        header = next(reader)
        require_distinct_columns(header, f"{path}, line {line}")
        named = max((index + 1 for index, name in enumerate(header) if name.strip()), default=0)
        line = titles + reader.line_num + 1
        for cells in reader:
            place, line = f"{path}, line {line}", titles + reader.line_num + 1
            if not any(cell.strip() for cell in cells) or cells == header:
                continue
            if len(cells) < named or any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(f"{place}: the header has {named} columns and this row has {len(cells)}")
            yield Row(dict(zip(header, cells, strict=False)), place, path.parent)
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: a quote is misplaced or never closed ({error})") from error


def _find_header(head: list[str], columns: Sequence[Column]) -> tuple[int, str]:
    def fit(candidate: tuple[int, str]) -> tuple[int, bool, int, int]:
        index, delimiter = candidate
        names = [
            folded(name)
            for name in next(csv.reader([head[index]], delimiter=delimiter, skipinitialspace=True))
        ]
        found = sum(any(folded(spelling) in names for spelling in spellings(column)) for column in columns)
        return found, len(names) > 1, -index, len(names)

    filled = (index for index, line in enumerate(head) if line.strip())
    return max(((index, delimiter) for index in filled for delimiter in _DELIMITERS), key=fit)

"""CSV and its kin. Cells stay text: with guessed types, one row could change how the rest is read."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path

from mixmin.config.data import Data, Private
from mixmin.data.lines import MAX_LINE_CHARACTERS, format_suffix, read_lines
from mixmin.data.tables.foreign import require_text
from mixmin.data.tables.grid import MAX_TITLE_ROWS, Rows, find_header, grid_rows, header_fit
from mixmin.data.tables.row import Column, Row
from mixmin.errors import InputError

DELIMITERS = ",;\t|"


def read_delimited(
    path: Path, spec: Data, columns: Sequence[Column], rows: Rows = grid_rows
) -> Iterator[Row]:
    """The header is the first line that names the most of `columns`, and it settles the delimiter."""
    lines = read_lines(path)
    head = list(islice(lines, MAX_TITLE_ROWS))
    if not any(line.strip() for line in head):
        raise InputError(f"{path} is empty")
    require_text(path, head)
    headers = {index: _as_header(line, columns) for index, line in enumerate(head) if line.strip()}
    titles = find_header({index: fit for index, (fit, _, _) in headers.items()}, str(path))
    _, width, delimiter = headers[titles]
    # Databases write tabs and bars without quoting, and a quote there may be a part of the text.
    may_be_unquoted = isinstance(spec, Private) and (delimiter in "\t|" or format_suffix(path) == ".tsv")
    span: list[str] = []

    def remembered() -> Iterator[str]:
        for line in chain(head[titles:], lines):
            span.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=True, strict=True)

    def located() -> Iterator[tuple[str, list[str]]]:
        line, kinds, has_last = titles + 1, set[bool](), False
        try:
            for cells in iter(partial(_next_row, reader), None):
                # R's write.table numbers the rows, in a column that its header lacks.
                if line > titles + 1 and any(cells) and head[titles].startswith('"'):
                    kinds.add(is_numbered := len(cells) == width + 1 and bool(re.match(r'"\d+"', span[0])))
                    if len(kinds) > 1:
                        raise InputError(f"{path}, line {line}: some rows have a cell more than the header")
                    cells, has_last = cells[is_numbered:], has_last or bool(cells[-1].strip())
                if may_be_unquoted and _are_whole_rows(span, delimiter, width):
                    raise InputError(
                        f"{path}, lines {line} to {line + len(span) - 1}: these are one row if the quotes "
                        "enclose a cell, and several if they are text; save the table as CSV or JSON Lines"
                    )
                yield f"{path}, line {line}", cells
                line += len(span)
                span.clear()
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: a quote is misplaced or never closed ({error})"
            ) from error
        if True in kinds and not has_last:
            raise InputError(
                f"{path}: each row has a cell more than the header, and either its first is a row number or "
                "its last is empty; give that column a name in the header"
            )

    yield from rows(located(), path.parent, ragged=False)


def split_line(line: str, delimiter: str) -> list[str]:
    return _next_row(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) or []


def _next_row(reader: Iterator[list[str]]) -> list[str] | None:
    """The limit on a cell's length is the whole process's, so it is raised only meanwhile."""
    before = csv.field_size_limit(MAX_LINE_CHARACTERS)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(before)


def _as_header(line: str, columns: Sequence[Column]) -> tuple[tuple[int, bool], int, str]:
    """The line's fit and its number of cells, under the delimiter that suits it best."""
    splits = {mark: split_line(line, mark) for mark in DELIMITERS}
    fits = ((header_fit(names, columns), len(names), mark) for mark, names in splits.items())
    return max(fits, key=lambda fit: fit[:2])


def _are_whole_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether each of several lines has the cells of a row by itself."""
    filled = (line for line in lines if line.strip())
    return len(lines) > 1 and all(line.count(delimiter) >= width - 1 for line in filled)

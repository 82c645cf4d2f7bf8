"""Excel workbooks, read as they would be if the sheet were saved as CSV."""

from __future__ import annotations

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from mixmin.config.data import Data, Private
from mixmin.data.cells import folded, text
from mixmin.data.tables.grid import MAX_TITLE_ROWS, Rows, find_header, grid_rows, header_fit
from mixmin.data.tables.row import Column, Row
from mixmin.errors import InputError, suggest

MAX_UNPACKED_BYTES = 2**31
_LEADING_ZEROS = re.compile(r"00+")

Located = tuple[str, list[object]]
Merged = dict[int, list[tuple[int, int, int]]]


def read_excel(path: Path, spec: Data, columns: Sequence[Column], rows: Rows = grid_rows) -> Iterator[Row]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES:,} bytes; save it as CSV")
        with _open(path, results=False) as book:
            sheet, titles = _find_table(book, path, spec.sheet, columns)
            grid: Iterator[Located] = islice(_grid(path, sheet), titles, None)
            if isinstance(spec, Private):
                grid = _within_units(grid, _merged_ranges(sheet), titles, spec.unit)
            yield from rows(grid, path.parent, ragged=True)
    except InputError:
        raise
    except Exception as error:  # openpyxl lets through whatever its zip and XML readers raise.
        raise InputError(f"cannot read {path} as an Excel workbook without a password: {error}") from error


@contextmanager
def _open(path: Path, *, results: bool) -> Iterator[Any]:
    import openpyxl  # type: ignore[import-untyped, unused-ignore]

    # The workbook's own `close` leaves the file open while a sheet is half read.
    with path.open("rb") as file:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            book = openpyxl.load_workbook(file, read_only=True, data_only=results)
        for sheet in book.worksheets:
            # Some programs state a wrong size, and rows past it would be lost.
            sheet.reset_dimensions()
        yield book


def _find_table(book: Any, path: Path, wanted: str | None, columns: Sequence[Column]) -> tuple[Any, int]:
    """The sheet, and the number of rows above its header."""
    sheets = [sheet for sheet in book.worksheets if wanted is None or folded(sheet.title) == folded(wanted)]
    if wanted and not sheets:
        raise InputError(f"{path} has no sheet {wanted!r}; {suggest(wanted, book.sheetnames)}")
    tables = []
    for sheet in sheets:
        head = enumerate(islice(_unmerged(sheet, sheet.iter_rows(values_only=True)), MAX_TITLE_ROWS))
        if fits := {index: header_fit(cells, columns) for index, cells in head if any(cells)}:
            tables.append((max(fits.values()), fits, sheet))
    if not tables:
        raise InputError(f"{path} is empty")
    (found, _), fits, sheet = max(tables, key=lambda table: table[0])
    rivals = [other.title for fit, _, other in tables if fit[0] == found]
    if len(rivals) > 1 and found:
        raise InputError(
            f"{path}: the sheets {', '.join(rivals)} all have the columns; choose one with `sheet`"
        )
    return sheet, find_header(fits, f"{path}, sheet {sheet.title}")


def _within_units(
    grid: Iterator[Located], merged: Merged, titles: int, unit: str | None
) -> Iterator[Located]:
    """A cell that covered the rows of several units would let one of them speak for the others."""
    yield (header := next(grid))
    ids = [at for at, name in enumerate(header[1]) if unit and header_fit([name], [unit])[0]]
    covered, above = 0, None
    for number, (location, cells) in enumerate(grid, start=titles + 2):
        own = [text(cells[at]) for at in ids if at < len(cells)] or number
        if number <= covered and own != above:
            raise InputError(
                f"{location}: a merged cell covers this row and the one above, which is another unit's; "
                "unmerge it and give each row its own value, or name the people's ids in private.unit"
            )
        covered, above = max([covered, *(end for _, _, end in merged.get(number, ()))]), own
        yield location, cells


def _grid(path: Path, sheet: Any) -> Iterator[Located]:
    for number, cells in enumerate(_unmerged(sheet, _values(path, sheet)), start=1):
        yield f"{path}, sheet {sheet.title}, row {number}", cells


def _unmerged(sheet: Any, rows: Iterator[Sequence[object]]) -> Iterator[list[object]]:
    """A merged cell's value stands in each cell that it covers."""
    merged, active = _merged_ranges(sheet), list[tuple[int, int, int, object]]()
    for number, row in enumerate(rows, start=1):
        cells = list(row)
        active = [one for one in active if one[2] >= number]
        active += [(*ends, cells[ends[0] - 1]) for ends in merged.get(number, ()) if ends[0] <= len(cells)]
        for left, right, _, value in active:
            cells += [""] * (right - len(cells))
            cells[left - 1 : right] = [value] * (right - left + 1)
        yield cells


@lru_cache(maxsize=1)
def _merged_ranges(sheet: Any) -> Merged:
    """By top row: the first column, the last, and the last row. openpyxl has them only for a whole
    workbook in memory."""
    from lxml.etree import iterparse
    from openpyxl.utils import range_boundaries  # type: ignore[import-untyped, unused-ignore]

    found: Merged = {}
    with sheet._get_source() as source:
        for _, element in iterparse(source, tag=("{*}row", "{*}mergeCell"), resolve_entities=False):
            if area := element.get("ref"):
                left, top, right, bottom = range_boundaries(area)
                found.setdefault(top, []).append((left, right, bottom))
            element.clear()
    return found


def _values(path: Path, sheet: Any) -> Iterator[list[object]]:
    with ExitStack() as opened:
        # openpyxl gives formulas or their results, and among results one that was never computed looks empty.
        results: Iterator[tuple[int, Any]] | None = None
        for number, cells in enumerate(sheet.iter_rows(), start=1):
            location = f"{path}, sheet {sheet.title}, row {number}"
            if formulas := [index for index, cell in enumerate(cells) if cell.data_type == "f"]:
                if results is None:
                    book = opened.enter_context(_open(path, results=True))
                    results = enumerate(book[sheet.title].iter_rows(), start=1)
                cells = next(row for at, row in results if at == number)
                if any(cells[index].value is None and cells[index].data_type == "n" for index in formulas):
                    raise InputError(
                        f"{location}: a formula has no result; open the workbook in Excel and save it"
                    )
            yield [_shown(cell) for cell in cells]


def _shown(cell: Any) -> object:
    """The number 7 in the format 000 is the id 007, and one past Excel's 15 digits is rounded."""
    if cell.value is None:
        return ""
    if isinstance(cell.value, int | float) and abs(cell.value) >= 10**15:
        return f"{cell.value:.14E}"
    if type(cell.value) is int and _LEADING_ZEROS.fullmatch(cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value

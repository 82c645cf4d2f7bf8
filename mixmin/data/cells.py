"""What one cell means. Each is read by itself, so no row can change how another is read."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from datetime import date
from decimal import Decimal
from functools import lru_cache

from mixmin.data.tables.values import MISSING_MARKS, MISSING_WORDS, plain
from mixmin.errors import InputError

_INVISIBLE = dict.fromkeys(map(ord, "\0\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}\N{WORD JOINER}"))
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0{1,2}")
_ROUNDED_NUMBER = re.compile(r"\d[.,]\d+E\+\d+", re.IGNORECASE)
_SPREADSHEET_TEXT = re.compile(r'="(.*)"')
# In lower case, "na" and "nat" may be somebody's name.
_MISSING_IDS = (MISSING_WORDS | MISSING_MARKS | {"none", "undefined"}) - {"na", "nat"}
SPREADSHEET_ERROR = re.compile(r"#[\w/]+[!?]")
TOTALS = re.compile(r"(?i)(grand |sub-?)?totals?:?")
_AGE = re.compile(r"(\d{1,3}) ?([DWMY])", re.IGNORECASE)
_IN_A_YEAR = {"D": 365.25, "W": 52.18, "M": 12, "Y": 1}
_LARGEST_EXACT_FLOAT = 2**53
_LONGEST_NAME = 200


def text(cell: object) -> str:
    """The cell as trimmed text. An empty one is "", and a spreadsheet's 7.0 is "7"; "007" stays "007"."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, float | Decimal) and math.isfinite(cell) and cell == int(cell):
        return str(int(cell))
    written = cell.decode("utf-8", "backslashreplace") if isinstance(cell, bytes) else str(cell)
    if not written.isascii() or "\0" in written:
        written = unicodedata.normalize("NFC", written).translate(_INVISIBLE)
    written = written.strip()
    match = _SPREADSHEET_TEXT.fullmatch(written) or _WHOLE_NUMBER.fullmatch(written)
    return match[1] if match else written


def folded(cell: object) -> str:
    """How names are compared: case, width, spacing, underscores and a full stop do not matter."""
    return _folded_name(cell) if isinstance(cell, str) and len(cell) < _LONGEST_NAME else _fold(cell)


def _fold(cell: object) -> str:
    return plain(text(cell))


# The same few labels and column names come up in every row.
_folded_name = lru_cache(maxsize=4096)(_fold)


def folded_filter(where: Mapping[str, Iterable[str]]) -> dict[str, frozenset[str]]:
    """A `where` of the config, ready to be held against many rows."""
    return {column: frozenset(map(folded, values)) for column, values in where.items()}


def unit_id(cell: object) -> str:
    """An id is text. One that is missing, or that was rounded, would merge different people into one unit."""
    written = text(cell)
    if written.casefold() in _MISSING_IDS or written in ("NA", "NaT") or SPREADSHEET_ERROR.fullmatch(written):
        raise InputError("the unit id is missing" + (f": {written!r} stands for no value" if written else ""))
    if TOTALS.fullmatch(written):
        raise InputError(f"{written!r} is no unit, but a row of totals over the others; take it out")
    if isinstance(cell, date):
        raise InputError(f"the unit id was turned into the date {written}; save the column as text")
    if isinstance(cell, list | dict) or "\n" in written:
        raise InputError(f"{written!r:.60} is not one unit id")
    if _ROUNDED_NUMBER.fullmatch(written) or (isinstance(cell, float) and abs(cell) >= _LARGEST_EXACT_FLOAT):
        raise InputError(f"the unit id {written} was rounded as a number; save the column as text")
    return written


def age(cell: object) -> str:
    """An age in years. DICOM, and tables made from it, write 058Y and 018M."""
    match = _AGE.fullmatch(text(cell))
    return f"{round(int(match[1]) / _IN_A_YEAR[match[2].upper()], 2):g}" if match else text(cell)


def number(cell: object) -> float:
    """A number, written with a decimal point or a decimal comma."""
    if isinstance(cell, int | float):
        return float(cell)
    written = folded(cell) if not text(cell).isascii() else text(cell)
    try:
        return float(written if "." in written else written.replace(",", "."))
    except ValueError:
        raise InputError(f"{written!r:.60} is not a number") from None

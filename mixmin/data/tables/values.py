"""What a cell of a table means. Each is read by itself, so no row can change how another is read.

This file is released with a table's model, and imports nothing of mixmin.
"""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Any

MISSING_WORDS = frozenset(
    {
        "",
        "na",
        "n/a",
        "n.a",
        "#n/a",
        "#na",
        "#nv",
        "<na>",
        "nan",
        "-nan",
        "np.nan",
        "nat",
        "1.#qnan",
        "-1.#ind",
    }
    | {"null", "(null)", "<null>", "[null]", "\\n", "(blank)", "#missing"}
)
"""What pandas, R, SQL, SAS and spreadsheets write for a missing value. "None" is a value in many tables."""
MISSING_MARKS = frozenset(".?-")
_FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_INVISIBLE = dict.fromkeys(map(ord, "\0\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}\N{WORD JOINER}"))
_SPREADSHEET_TEXT = re.compile(r'="(.*)"')
_ISO_DATE = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)([ t]\d.*)?")
_DOTTED_DATE = re.compile(r"(\d\d?)\.(\d\d?)\.(\d{4})( \d.*)?")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAMED_DATE = re.compile(rf"(\d\d?)[ -]?({'|'.join(_MONTHS)})[a-z]*[ -]?(\d{{4}})( \d.*)?")
_SLASHED_DATE = re.compile(r"\d\d?[-/]\d\d?[-/]\d\d(\d\d)?( \d.*)?")
_ANY_NUMBER = re.compile(r"[+-]?\d*[.,]\d+(e[+-]?\d+)?")
# A spreadsheet's, so that a date which lost its format is still the same number.
_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)
_LARGEST = 1e30
_NUMBERS = (float, int, Decimal, Real)


def plain(cell: object) -> str:
    """How names are compared: case, width, spacing, underscores and a full stop do not matter."""
    written = cell.decode("utf-8", "backslashreplace") if isinstance(cell, bytes) else str(cell)
    if not written.isascii() or "\0" in written:
        written = unicodedata.normalize("NFKC", written).translate(_INVISIBLE).replace("\N{MINUS SIGN}", "-")
    written = " ".join(written.replace("_", " ").casefold().split()).removesuffix(".")
    return match[1] if (match := _SPREADSHEET_TEXT.fullmatch(written)) else written


def columns_named(names: Iterable[str], header: Iterable[object]) -> list[object]:
    """For each name the column that is spelt exactly so, or else the only one that is spelt nearly so."""
    alike: dict[str, list[object]] = {}
    for column in header:
        alike.setdefault(plain(column), []).append(column)
    found = []
    for name in names:
        near = alike[plain(name)]
        fitting = [column for column in near if str(column).strip() == name] or near
        if len(fitting) > 1:
            raise ValueError(f"{name!r} could be the column {' or '.join(map(repr, fitting))}; rename one")
        found.append(fitting[0])
    return found


def read_cell(cell: object, decimal: str = ".") -> float | str:
    """A number if the cell holds one, and otherwise its `plain` text.

    A missing value is NaN, yes and no are 1 and 0, and a date is a number of days.
    """
    if isinstance(cell, _NUMBERS):
        return _bounded(cell)
    return _read_text("" if cell is None else plain(cell), decimal)


@lru_cache(maxsize=2**16)
def _read_text(written: str, decimal: str) -> float | str:
    if written in MISSING_WORDS or written in MISSING_MARKS:
        return math.nan
    if written in _FLAGS:
        return _FLAGS[written]
    if (days := _days(written)) is not None:
        return days
    other = "," if decimal == "." else "."
    # 1,234 may be either number. 1,234.5, 1,234,567 and 1 234 can be only one.
    groups = re.fullmatch(rf"[+-]?\d{{1,3}}([ '’{other}])\d{{3}}((\1\d{{3}})*([{decimal}]\d+)?)", written)
    digits = written.replace(groups[1], "") if groups and (groups[1] != other or groups[2]) else written
    if re.fullmatch(rf"[+-]?((\d+([{decimal}]\d*)?|[{decimal}]\d+)(e[+-]?\d+)?|inf|infinity)", digits):
        return _bounded(float(digits.replace(decimal, ".")))
    return written


def read_number(cell: object, decimal: str = ".") -> float:
    value = read_cell(cell, decimal)
    if isinstance(value, str):
        raise ValueError(near_miss(value) or f"{cell!r:.60} is not a number")
    return value


def near_miss(text: str) -> str | None:
    """Why text that looks like a number or a date is not read as one."""
    if _ANY_NUMBER.fullmatch(text):
        mark = "," if "," in text else "."
        return f'{text!r} is not a number; if {mark!r} is the decimal mark, set `decimal: "{mark}"`'
    if _SLASHED_DATE.fullmatch(text):
        return f"in {text!r} the day or the month may come first; write dates as 2024-12-31"
    return None


def _bounded(number: Any) -> float:
    """Far inside what single precision holds. Adding 0 makes -0 the same as 0."""
    if number != number:
        return math.nan
    return float(number) + 0.0 if abs(number) < _LARGEST else _LARGEST if number > 0 else -_LARGEST


def _days(written: str) -> float | None:
    if match := _ISO_DATE.fullmatch(written):
        year, month, day, time = match.groups()
    elif match := _DOTTED_DATE.fullmatch(written):
        day, month, year, time = match.groups()
    elif match := _NAMED_DATE.fullmatch(written):
        day, month, year, time = match[1], str(_MONTHS.index(match[2]) + 1), match[3], match[4]
    else:
        return None
    time = re.sub(r"^.(\d:)", r" 0\1", time or "").upper()
    try:
        moment = datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}{time}")
    except ValueError:
        return None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH).total_seconds() / 86_400

"""What a cell of a table means. Each is read by itself, so no row can change how another is read.

This file is released with a table's model, and imports nothing of mixmin.
"""

from __future__ import annotations

import math
import re
import unicodedata
from datetime import UTC, date, datetime
from decimal import Decimal
from numbers import Real

# What pandas, R, SQL, SAS and spreadsheets write for a missing value. "None" is a value in many tables.
_MISSING = re.compile(r"[.?-]?|na|nan|nat|#?n/a|<na>|\(?null\)?|\\n|#nv")
_FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_INVISIBLE = dict.fromkeys(map(ord, "\0\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}\N{WORD JOINER}"))
_SPREADSHEET_TEXT = re.compile(r'="(.*)"')
_ISO_DATE = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)([ t]\d.*)?")
_DOTTED_DATE = re.compile(r"(\d\d?)\.(\d\d?)\.(\d{4})( \d.*)?")
_SLASHED_DATE = re.compile(r"\d\d?[-/]\d\d?[-/]\d\d(\d\d)?( \d.*)?")
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0{1,2}")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LARGEST = 1e30


def plain(cell: object) -> str:
    """How names are compared: case, width, spacing and underscores do not matter."""
    written = cell.decode("utf-8", "backslashreplace") if isinstance(cell, bytes) else str(cell)
    written = unicodedata.normalize("NFKC", written).translate(_INVISIBLE).replace("\N{MINUS SIGN}", "-")
    written = " ".join(written.replace("_", " ").casefold().split())
    return match[1] if (match := _SPREADSHEET_TEXT.fullmatch(written)) else written


def read_number(cell: object, decimal: str = ".") -> float:
    """NaN for a missing value, 1 and 0 for yes and no, and days since 1970 for a date.

    Raises:
        ValueError: the cell is text, or could mean two numbers.
    """
    if isinstance(cell, Real | Decimal):
        return _bounded(cell)
    written = "" if cell is None else plain(cell)
    if _MISSING.fullmatch(written):
        return math.nan
    if written in _FLAGS:
        return _FLAGS[written]
    if (days := _days(cell if isinstance(cell, date) else written)) is not None:
        return days
    other = "," if decimal == "." else "."
    # 1,234 may be either number. 1,234.5, 1,234,567 and 1 234 can be only one.
    grouped = re.fullmatch(rf"[+-]?\d{{1,3}}([ '’{other}])\d{{3}}((\1\d{{3}})*([{decimal}]\d+)?)", written)
    if grouped and (grouped[1] != other or grouped[2]):
        written = written.replace(grouped[1], "")
    if re.fullmatch(rf"[+-]?((\d+([{decimal}]\d*)?|[{decimal}]\d+)(e[+-]?\d+)?|inf|infinity)", written):
        return _bounded(float(written.replace(decimal, ".")))
    if re.fullmatch(rf"[+-]?\d*[{other}]\d+(e[+-]?\d+)?", written):
        raise ValueError(f'{cell!r} is not a number with `decimal: "{decimal}"`')
    if _SLASHED_DATE.fullmatch(written):
        raise ValueError(f"in {cell!r} the day or the month may come first; write dates as 2024-12-31")
    raise ValueError(f"{cell!r:.60} is not a number")


def read_category(cell: object) -> str:
    """A name that is equal for the spellings of one category, or "" for a missing value."""
    if isinstance(cell, float | Decimal) and math.isfinite(cell) and cell == int(cell):
        return str(int(cell))
    written = "" if cell is None else plain(cell)
    if _MISSING.fullmatch(written):
        return ""
    if written in _FLAGS:
        return str(int(_FLAGS[written]))
    if match := _WHOLE_NUMBER.fullmatch(written):
        return match[1]
    return re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", written).removesuffix(" 00:00:00")


def _bounded(number: Real | Decimal | float) -> float:
    """Far inside what single precision holds."""
    return math.nan if number != number else float(max(-_LARGEST, min(number, _LARGEST)))  # type: ignore[type-var]


def _days(cell: date | str) -> float | None:
    written = cell.isoformat() if isinstance(cell, date) else cell
    if match := _ISO_DATE.fullmatch(written.lower()):
        year, month, day, time = match.groups()
    elif match := _DOTTED_DATE.fullmatch(written):
        day, month, year, time = match.groups()
    else:
        return None
    time = re.sub(r"^.(\d:)", r" 0\1", time or "").upper()
    try:
        moment = datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}{time}")
    except ValueError:
        raise ValueError(f"{cell!r:.60} is not a date") from None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH).total_seconds() / 86_400

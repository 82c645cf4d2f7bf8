"""What a cell of a table means. Each is read by itself, so no row can change how another is read.

This file is released with a table's model, and imports nothing of mixmin.
"""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

MISSING_WORDS = frozenset(
    {"", "na", "n/a", "n.a", "#n/a", "#na", "#nv", "<na>", "nan", "-nan", "np.nan", "nat"}
    | {"1.#qnan", "-1.#ind", "null", "(null)", "<null>", "[null]", "\\n", "(blank)", "#missing"}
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
_MONTH_FIRST = re.compile(rf"({'|'.join(_MONTHS)})[a-z]*\.? (\d\d?),? (\d{{4}}),?( \d.*)?")
_SHORT_YEAR = re.compile(rf"\d\d?[ -]?({'|'.join(_MONTHS)})[a-z]*[ -]?\d\d( \d.*)?")
_TIME = re.compile(r"([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([ap]m)?")
# A spreadsheet's errors, and the codes of Stata and SAS.
_NO_VALUE = re.compile(r"#(ref!|value!|div/0!|name\?|num!|null!)|\.[a-z]")
_BOUND = re.compile(r"([<>≤≥])(=?) ?(.+)|(.+\d) ?\+")
_WITH_A_UNIT = re.compile(r"([+-]?)[$€£] ?(.+)|(.+?) ?[%$€£]")
_PADDED, _TRAILING_ZERO = re.compile(r"0\d+(\.\d+)?"), re.compile(r"\d+\.\d+0")
_SLASHED_DATE = re.compile(r"\d\d?[-/]\d\d?[-/]\d\d(\d\d)?( \d.*)?")
_ANY_NUMBER = re.compile(r"[+-]?\d*[.,]\d+(e[+-]?\d+)?")
# A spreadsheet's, so that a date which lost its format is still the same number.
_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)
LARGEST = 1e30
_BEYOND_A_BOUND = 0.01
_NUMBERS = (float, int, Decimal, Real)


def plain(cell: object) -> str:
    """How names are compared: case, width, spacing, underscores and a full stop do not matter.

    REDCap writes a minus sign as a fourth underscore.
    """
    written = cell.decode("utf-8", "backslashreplace") if isinstance(cell, bytes) else str(cell)
    if not written.isascii() or "\0" in written:
        written = unicodedata.normalize("NFKC", written).translate(_INVISIBLE).replace("\N{MINUS SIGN}", "-")
    written = " ".join(written.replace("____", " -").replace("_", " ").casefold().split()).removesuffix(".")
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
    """A number if the cell plainly holds one, and otherwise its `plain` text.

    A missing value is NaN, yes and no are 1 and 0, and a date is a number of days. A row without an id is
    placed in its partition by this, so it must stay as it is.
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


def as_number(cell: object, decimal: str = ".") -> float | str:
    """As `read_cell`, and also a bound such as > 89, a percentage, a price and a time of day."""
    value = read_cell(cell, decimal)
    return _number_in(value, decimal) if isinstance(value, str) else value


@lru_cache(maxsize=2**16)
def _number_in(written: str, decimal: str) -> float | str:
    if _NO_VALUE.fullmatch(written):
        return math.nan
    if match := _TIME.fullmatch(written):
        hour = int(match[1]) % 12 + 12 * (match[4] == "pm") if match[4] else int(match[1])
        return (3600 * hour + 60 * int(match[2]) + float(match[3] or 0)) / 86_400
    if (bound := _BOUND.fullmatch(written)) and len(written) < 40:
        value = as_number(bound[3] or bound[4], decimal)
        side = 0 if bound[2] else {"<": -1, ">": 1}.get(bound[1], 0)
        return written if isinstance(value, str) else _bounded(value + side * _BEYOND_A_BOUND * abs(value))
    bare = re.sub(r" (utc|gmt)$", "", written)
    if match := _MONTH_FIRST.fullmatch(bare):
        bare = f"{match[2]} {match[1]} {match[3]}{match[4] or ''}"
    elif match := _WITH_A_UNIT.fullmatch(bare):
        bare = match[3] or match[1] + match[2]
    return written if isinstance(value := _read_text(bare, decimal), str) else value


def read_number(cell: object, decimal: str = ".") -> float:
    value = as_number(cell, decimal)
    if isinstance(value, str):
        raise ValueError(near_miss(value) or f"{cell!r:.60} is not a number")
    return value


def read_category(cell: object, decimal: str = ".") -> float | str:
    """As `read_cell`, but a code keeps its zeros, as 0340 and 250.10 must, and a dash may be a result."""
    if code := code_in(cell):
        return code
    is_empty = isinstance(cell, str | bytes) and _NO_VALUE.fullmatch(plain(cell))
    return math.nan if is_empty else read_cell(cell, decimal)


def code_in(cell: object) -> str:
    """The cell, if it says more as a category than as a number."""
    written = plain(cell) if isinstance(cell, str | bytes) else ""
    return (
        written if written == "-" or _PADDED.fullmatch(written) or _TRAILING_ZERO.fullmatch(written) else ""
    )


def near_miss(text: str) -> str | None:
    """Why text that looks like a number or a date is not read as one."""
    unit = _WITH_A_UNIT.fullmatch(text)
    if _ANY_NUMBER.fullmatch(bare := (unit[3] or unit[2]) if unit else text):
        mark = "," if "," in bare else "."
        thousands = f"if {mark!r} separates thousands, save the numbers without it, and "
        may_be = bool(re.fullmatch(r"[+-]?[1-9]\d?\d?[.,]\d{3}", bare))
        advice = f'{thousands * may_be}if {mark!r} is the decimal mark, set `decimal: "{mark}"`'
        return f"{text!r} is not a number; {advice}"
    if _SLASHED_DATE.fullmatch(text):
        return f"in {text!r} the day or the month may come first; write dates as 2024-12-31"
    if _SHORT_YEAR.fullmatch(text):
        return f"{text!r} does not say its century; write dates as 2024-12-31"
    return None


def coder(column: Mapping[str, Any], decimal: str) -> Callable[[object], float]:
    """From a cell to what a model is given: a number, a category's index, NaN if it is missing, or infinity
    if it is none that the model knows."""
    if "categories" not in column:
        read = (
            read_number if not column.get("found") else _number_or_unknown if column.get("ramps", 1) else _any
        )
        return lambda cell: read(cell, decimal)
    names = [read_category(name) for name in column["categories"]]
    indices = {_unpadded(name): float(index) for index, name in enumerate(names)}
    indices |= {name: float(index) for index, name in enumerate(names)}

    def code(cell: object) -> float:
        value = value if (value := read_category(cell, decimal)) in indices else _unpadded(value)
        return math.nan if value != value else indices.get(value, math.inf)

    return code


def _number_or_unknown(cell: object, decimal: str) -> float:
    value = as_number(cell, decimal)
    if isinstance(value, str) and (why := near_miss(value)):
        raise ValueError(why)
    return math.inf if isinstance(value, str) else value


def _any(cell: object, decimal: str) -> float:
    """Only whether the cell is filled."""
    return 0.0 if isinstance(value := as_number(cell, decimal), str) or value == value else math.nan


def _unpadded(category: float | str) -> float | str:
    """What it may also stand for: 1 for 1.00, and a missing value for a dash."""
    return read_cell(category) if isinstance(category, str) and not _PADDED.fullmatch(category) else category


SUMMARIES = ("last", "mean", "lowest", "highest")


def summary_rows(
    records: NDArray[Any], times: NDArray[Any], numbers: NDArray[Any], count: int, cells: Any = ()
) -> Any:
    """By name, each of `count` records' summaries of one column, but for "last" the row, or -1.

    Rows whose time is NaN are left out. No summary depends on the rows' order, or on another record. Text is
    infinity among the `numbers`, so it may be the last value, and `cells` settle which of two at one time.
    """
    ranks, is_text = np.zeros(len(numbers), dtype=np.intp), np.isinf(numbers)
    ranks[is_text] = np.unique(
        [plain(cells[at])[:100] for at in np.flatnonzero(is_text)], return_inverse=True
    )[1]
    order = np.lexsort((ranks, numbers, times, records))
    order = order[~np.isnan(numbers[order]) & ~np.isnan(times[order])]
    last, lowest, highest = np.full(count, -1), np.full(count, np.nan), np.full(count, np.nan)
    np.maximum.at(last, records[order], np.arange(len(order)))
    last = np.append(order, -1)[last]
    order = order[np.isfinite(numbers[order])]
    own, values = records[order], numbers[order]
    np.fmin.at(lowest, own, values)
    np.fmax.at(highest, own, values)
    with np.errstate(invalid="ignore"):
        mean = np.bincount(own, values, count) / np.bincount(own, minlength=count)
    return {"last": last, "mean": mean, "lowest": lowest, "highest": highest}


def summary_of(name: str) -> tuple[str, str]:
    """The column of a series that a model's input comes from, and which summary it is."""
    match = re.fullmatch(rf"(.*) \(({'|'.join(SUMMARIES)})\)", name)
    return (match[1], match[2]) if match else (name, "last")


def _bounded(number: Any) -> float:
    """Far inside what single precision holds. Adding 0 makes -0 the same as 0."""
    if number != number:
        return math.nan
    return float(number) + 0.0 if abs(number) < LARGEST else LARGEST if number > 0 else -LARGEST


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

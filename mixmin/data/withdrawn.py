"""The units that `private.exclude` names. They are left out before the split, as if they had no rows."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from mixmin.config.data import Data, Private
from mixmin.data import cells
from mixmin.data.lines import format_suffix, read_lines
from mixmin.data.records import Records, Store
from mixmin.data.tables.delimited import DELIMITERS, read_delimited, split_line
from mixmin.data.tables.excel import read_excel
from mixmin.data.tables.foreign import require_text
from mixmin.data.tables.grid import MAX_TITLE_ROWS, grid_rows, header_fit
from mixmin.data.tables.readers import TABLE_READERS
from mixmin.data.tables.row import Row
from mixmin.data.units import Lookalikes, names_a_person
from mixmin.errors import InputError

log = logging.getLogger("mixmin")

_MAX_NAMED = 10
_SEPARATOR = re.compile(rf"[{DELIMITERS}\s]+")
_IF_ABSENT = "if that person has no rows, take the line out"


def withdrawn_ids(spec: Data) -> frozenset[str]:
    """The unit's column of a table, or one id a line, each read as a cell is."""
    if not isinstance(spec, Private) or spec.exclude is None or spec.unit is None:
        return frozenset()
    try:
        return frozenset(row.read(spec.unit, cells.unit_id) for row in _rows(spec.exclude, spec.unit))
    except InputError as error:
        raise InputError(f"private.exclude: {error}") from error


def _rows(path: Path, unit: str) -> Iterator[Row]:
    reader = TABLE_READERS.get(format_suffix(path), read_delimited)
    if reader is read_excel:
        reader = partial(read_excel, rows=partial(_below_the_name, unit))
    elif reader is read_delimited:
        head = list(islice(read_lines(path), MAX_TITLE_ROWS))
        require_text(path, head)
        splits = (split_line(line, mark) for line in head for mark in DELIMITERS)
        if not any(len(names) > 1 and header_fit(names, [unit])[0] for names in splits):
            return _lines(path, unit)
    return reader(path, Data(path=str(path)), [unit])


def _below_the_name(
    unit: str, grid: Iterator[tuple[str, Sequence[object]]], folder: Path, *, ragged: bool
) -> Iterator[Row]:
    """A lone id would pass for the header of an empty list."""
    location, names = first = next(grid)
    if not header_fit(names, [unit])[0]:
        raise InputError(f"{location}: there is no column {unit!r}; write that name above the ids")
    return grid_rows(chain([first], grid), folder, ragged=ragged)


def _lines(path: Path, unit: str) -> Iterator[Row]:
    """An id may hold a comma, so a line is not split. The first may be the name of the unit's column."""
    for number, line in enumerate(read_lines(path), start=1):
        written = cells.text(line)
        if written.startswith('"') and written.endswith('"'):
            written = written[1:-1].replace('""', '"')
        if cells.text(written) and (number > 1 or cells.folded(written) != cells.folded(unit)):
            yield Row({unit: written}, f"{path}, line {number}", path.parent)


def without(withdrawn: frozenset[str], records: Records[Store]) -> Records[Store]:
    if not withdrawn:
        return records
    kept = records.select(np.array([unit not in withdrawn for unit in records.split_ids], dtype=np.bool_))
    if not len(kept):
        raise InputError("private.exclude: it names every unit")
    return kept


def require_withdrawals_found(
    spec: Private, withdrawn: frozenset[str], parts: Iterable[Records[Store]]
) -> None:
    """The card says that these people were left out, so no id may miss its owner for a reason that shows.

    One that is simply not there is in order: its rows may have been deleted, or lie in another extract.
    """
    seen = {unit for part in parts for unit in (*part.split_ids, *part.passed_over)} if withdrawn else set()
    if not (unmatched := sorted(withdrawn - seen)):
        return
    if fault := _misspelt(spec, unmatched, seen, withdrawn) or _of_another_kind(spec, withdrawn, seen):
        raise InputError(f"private.exclude: {spec.exclude}: {fault}")
    more = f", and {len(unmatched) - _MAX_NAMED} more" if len(unmatched) > _MAX_NAMED else ""
    named = ", ".join(map(repr, unmatched[:_MAX_NAMED]))
    log.warning("private.exclude: these ids are not in the data: %s%s", named, more)


def _misspelt(spec: Private, unmatched: list[str], seen: set[str], withdrawn: frozenset[str]) -> str | None:
    staying = Lookalikes(sorted(seen - withdrawn))
    foreign_marks = set(DELIMITERS).difference(*seen)
    for unit in unmatched:
        if alike := staying.of(unit):
            return (
                f"{unit!r} is not in the data, but {alike!r} is, and would stay in; spell the id as the data "
                f"does, or {_IF_ABSENT}"
            )
        if not foreign_marks.isdisjoint(unit) or any(map(staying.of, _pieces(unit))):
            return (
                f"{unit!r:.80} seems to hold more than an id; give one id a line, or a header that calls the "
                f"column of ids {spec.unit!r}, or {_IF_ABSENT}"
            )
    return None


def _pieces(line: str) -> Iterator[str]:
    """What could be the id in a line with several cells. An id may have a separator of its own."""
    for gap in _SEPARATOR.finditer(line):
        yield from (line[: gap.start()], line[gap.end() :])
    yield from filter(None, _SEPARATOR.split(line))


def _of_another_kind(spec: Private, withdrawn: frozenset[str], seen: set[str]) -> str | None:
    if not seen or not withdrawn.isdisjoint(seen):
        return None
    headings = sorted(filter(names_a_person, withdrawn))
    if ids := sorted(withdrawn.difference(headings)):
        if headings:
            return (
                f"none of its ids is in the data, and it is headed {headings[0]!r}; list those of the column "
                f"{spec.unit!r}, under that name"
            )
        usual = set(map(_alphabet, seen))
        # A heading or a comment may look like an id.
        odd = [unit for unit in ids if _alphabet(unit) not in usual]
        if 2 * len(odd) >= len(ids):
            return (
                f"none of its ids is in the data, and they are like {odd[0]!r:.60} where those of the column "
                f"{spec.unit!r} are like {min(seen)!r:.60}; list the latter kind, or {_IF_ABSENT}"
            )
    return None


def _alphabet(unit: str) -> frozenset[str]:
    """Whether an id has digits, whether it has letters, and which other marks."""
    return frozenset("0" if mark.isdigit() else "a" if mark.isalpha() else mark for mark in unit)

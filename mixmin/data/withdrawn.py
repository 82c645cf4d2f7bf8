"""The units that `private.exclude` names. They are left out before the split, as if they had no rows."""

from __future__ import annotations

import logging
from collections.abc import Iterable

import numpy as np

from mixmin.config.data import Data, Private
from mixmin.data import cells
from mixmin.data.lines import read_lines
from mixmin.data.records import Records, Store, loosely
from mixmin.errors import InputError

log = logging.getLogger("mixmin")

_MAX_NAMED = 10


def withdrawn_ids(spec: Data) -> frozenset[str]:
    """One id a line, read as a cell is. The first line may be the name of the unit's column."""
    if not isinstance(spec, Private) or spec.exclude is None:
        return frozenset()
    ids = set()
    for number, line in enumerate(read_lines(spec.exclude), start=1):
        written = cells.text(line)
        if number == 1 and written.startswith(("PK\x03\x04", "PAR1")):
            raise InputError(f"private.exclude: {spec.exclude} is no text file; save one id a line as text")
        if written.startswith('"') and written.endswith('"'):
            written = written[1:-1].replace('""', '"')
        if cells.text(written) and (number > 1 or cells.folded(written) != cells.folded(spec.unit)):
            try:
                ids.add(cells.unit_id(written))
            except InputError as error:
                raise InputError(f"{spec.exclude}, line {number}: {error}") from error
    return frozenset(ids)


def without(withdrawn: frozenset[str], records: Records[Store]) -> Records[Store]:
    if not withdrawn:
        return records
    kept = records.select(np.array([unit not in withdrawn for unit in records.split_ids], dtype=np.bool_))
    if not len(kept):
        raise InputError("private.exclude: it names every unit")
    return kept


def warn_of_unmatched(withdrawn: frozenset[str], parts: Iterable[Records[Store]]) -> None:
    """An id that matches nothing may be misspelt, and then its owner is still trained on."""
    seen = {unit for part in parts for unit in (*part.split_ids, *part.passed_over)} if withdrawn else set()
    if unmatched := withdrawn - seen:
        staying = {loosely(unit): unit for unit in seen - withdrawn}
        alike = {unit: staying[loosely(unit)] for unit in unmatched if loosely(unit) in staying}
        named = [
            f"{unit!r} (but {alike[unit]!r} is, and stays in)" if unit in alike else repr(unit)
            for unit in sorted(unmatched, key=lambda unit: (unit not in alike, unit))[:_MAX_NAMED]
        ]
        more = f", and {len(unmatched) - len(named)} more" if len(unmatched) > len(named) else ""
        log.warning("private.exclude: these ids are not in the data: %s%s", ", ".join(named), more)

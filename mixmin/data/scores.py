"""Log-likelihoods that users computed themselves: a row for each record, a column for each source."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mixmin.config.data import Private
from mixmin.data import cells
from mixmin.data.records import Records, string_array
from mixmin.data.sources import SINGLE_OUTPUT, Sources
from mixmin.data.tables.readers import Formats, read_rows
from mixmin.data.tables.row import Row
from mixmin.data.units import lookalike_doubts
from mixmin.errors import InputError
from mixmin.storage import digest

_SUMMARIES = frozenset({"sum", "mean", "average"})


def read_scores(path: Path, unit: str, cache: Path) -> tuple[Records[NDArray[np.float64]], Sources]:
    """Columns are the unit's, then `SOURCE` for one weight vector or `OUTPUT|SOURCE` for one an output."""
    ids, values = [], []
    columns: list[str] = []
    for row in read_rows(
        Private(name="scores", path=str(path.absolute()), unit=unit), [unit], cache, Formats()
    ):
        ids.append(row.read(unit, cells.unit_id))
        if cells.folded(ids[-1]) in _SUMMARIES:
            raise InputError(
                f"{row.location}: a row of totals would count every unit twice; remove {ids[-1]!r}"
            )
        names = _score_columns(row, unit)
        columns = columns or names
        # The order of the sources is released, so it must not depend on which unit comes first.
        if names != columns:
            raise InputError(f"{row.location}: every row needs the same columns in one order, not {names}")
        values.append(np.array([row.read(column, _log_likelihood) for column in columns]))
    if not ids:
        raise InputError(f"{path} has no rows")

    pairs = [[cells.text(part) for part in column.rpartition("|")[::2]] for column in columns]
    if not pairs or len({bool(output) for output, _ in pairs}) != 1:
        raise InputError(f"{path}: beside {unit!r}, name every column SOURCE, or every column OUTPUT|SOURCE")
    outputs, sources = (
        {name: index for index, name in enumerate(dict.fromkeys(names))} for names in zip(*pairs, strict=True)
    )
    offered = np.zeros((len(outputs), len(sources)), dtype=np.bool_)
    scores = np.full((len(ids), *offered.shape), -np.inf)
    for (output, source), column in zip(pairs, np.transpose(values), strict=True):
        offered[outputs[output], sources[source]] = True
        scores[:, outputs[output], sources[source]] = column
    blank = np.isnan(scores)
    unknown = (blank == offered).all(axis=2)
    if partly := np.flatnonzero((blank.any(axis=2) & ~unknown).any(axis=1)).tolist():
        raise InputError(
            f"{path}, record {partly[0] + 1}: some scores are empty; leave all of an output's empty, for an "
            "unknown label, or none"
        )
    scores[unknown] = 0
    records = Records(
        store=scores,
        rows=np.arange(len(ids)),
        contents=string_array([digest(record.tobytes()) for record in scores]),
        ids=string_array(ids),
        labels=np.empty((len(ids), 0), dtype=np.int8),
        label_names=tuple(columns),
        doubts=lookalike_doubts(ids, str(path)),
    )
    return records, Sources.unsized([output or SINGLE_OUTPUT for output in outputs], list(sources), offered)


def _score_columns(row: Row, unit: str) -> list[str]:
    """A column without a name is a spreadsheet's margin or a data frame's index."""
    return [name for name in row.cells if cells.folded(name) not in ("", cells.folded(unit))]


def _log_likelihood(cell: object) -> float:
    value = cells.number(cell) if cells.text(cell) else np.nan
    if value == np.inf:
        raise InputError("a log-likelihood cannot be +inf")
    return value

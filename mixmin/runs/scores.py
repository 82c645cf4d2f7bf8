"""A user's own scores, held against the private data."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from mixmin.data.records import Records
from mixmin.data.scores import read_scores
from mixmin.data.sources import Sources
from mixmin.data.withdrawn import require_withdrawals_found, withdrawn_ids, without
from mixmin.errors import InputError
from mixmin.runs.run import Run
from mixmin.runs.unit_ids import require_same_ids


def scores_of(run: Run, path: Path) -> tuple[Records[Any], Sources]:
    """Without the units of a fixed test set."""
    private = run.config.private
    if run.folder.previous.exists():
        raise InputError("--scores cannot be used in an update, which reads its new units alone")
    if run.config.mixture.method != "learned":
        raise InputError("--scores needs mixture.method: learned")
    if run.config.chooses_share:
        raise InputError("--scores needs a number as split.weights, since auto rests on the public data")
    if private.unit is None:
        raise InputError("--scores needs private.unit, the column by which both files name a record's unit")
    records, sources = read_scores(path, private.unit, run.folder.private / "cache")
    require_withdrawals_found(private, withdrawn := withdrawn_ids(private), [records])
    records = without(withdrawn, records)
    if private.test and (test := run.private_data.fixed_test) is not None:
        held_out = set(test.split_ids)
        records = records.select(np.array([unit not in held_out for unit in records.split_ids]))
    if (data := private_records_if_any(run)) is not None:
        require_same_ids(records.split_ids, data.split_ids)
    return records, sources


def private_records_if_any(run: Run) -> Records[Any] | None:
    """Those who want only the weights from their own scores need no private data that mixmin can read."""
    try:
        return run.private_data.records
    except InputError:
        return None

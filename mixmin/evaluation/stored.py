"""An evaluation's files in private/."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mixmin.errors import InputError
from mixmin.evaluation.bootstrap import Estimate
from mixmin.evaluation.measure import Entries
from mixmin.storage import read_json, replacing, spreadsheet_text, write_json, write_text

EVALUATION = "evaluation.json"
_TABLE, _RESAMPLES = "evaluation.csv", "evaluation-resamples.npy"


def write_evaluation(private: Path, evaluation: Entries, parts: Estimate) -> None:
    """The JSON file goes first and comes last, so that it vouches for the other two."""
    (private / EVALUATION).unlink(missing_ok=True)
    with replacing(private / _RESAMPLES) as partial, partial.open("wb") as file:
        np.save(file, np.column_stack([parts.value, parts.resampled]))
    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows(
        [spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row]
        for row in _rows(evaluation)
    )
    write_text(private / _TABLE, table.getvalue())
    write_json(private / EVALUATION, evaluation)


def read_evaluation(private: Path) -> tuple[Entries, Estimate]:
    evaluation = read_json(private / EVALUATION)
    try:
        table = np.load(private / _RESAMPLES)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"{private / _RESAMPLES} is missing or damaged; run `mixmin evaluate` again"
        ) from error
    return evaluation, Estimate(table[:, 0], table[:, 1:])


def _rows(evaluation: Entries) -> Iterator[tuple[Any, ...]]:
    yield "records", "class", "metric", "value", "low", "high", "num_units"
    sets = {"test": evaluation} | {f"external: {name}": own for name, own in evaluation["external"].items()}
    for name, own in sets.items():
        for label, entry in {"": own, **own.get("classes", {})}.items():
            for metric, found in entry["metrics"].items():
                yield name, label, metric, found["value"], found["low"], found["high"], own["num_units"]
    for column, comparison in evaluation["subgroups"].items():
        for name, group in comparison["groups"].items():
            values = (group[key] for key in ("value", "low", "high", "num_units"))
            yield f"{column}: {name}", "", evaluation["headline"], *values

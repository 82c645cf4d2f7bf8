"""The files of Stata, SPSS and SAS. A value that has a label is read as that label."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from mixmin.config.data import Data
from mixmin.data.tables.row import Column, Row
from mixmin.errors import explained

KINDS = {".dta": "dta", ".sav": "sav", ".zsav": "sav", ".sas7bdat": "sas7bdat", ".xpt": "xport"}


def read_statistical(path: Path, spec: Data, columns: Sequence[Column]) -> Iterator[Row]:
    import pyreadstat

    with explained(f"cannot read {path}"):
        cells, about = getattr(pyreadstat, f"read_{KINDS[path.suffix.lower()]}")(path, output_format="dict")
    labels = [about.variable_value_labels.get(name, {}) for name in cells]
    for number, values in enumerate(zip(*cells.values(), strict=True), start=1):
        shown = (own.get(value, value) for own, value in zip(labels, values, strict=True))
        yield Row(dict(zip(cells, shown, strict=True)), f"{path}, row {number}", path.parent)

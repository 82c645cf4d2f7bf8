"""A table's predictions as one array."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from mixmin.config.data import Data
from mixmin.config.names import DESCRIPTION
from mixmin.models.table_models import TableModel
from mixmin.storage import read_json
from mixmin.tasks import objective_named
from mixmin.tasks.base import Array
from mixmin.tasks.modalities.table.modality import TableModality

_ROWS_AT_ONCE = 8192


@torch.no_grad()
def predict_rows(folder: Path, table: Any, network: str | None = None) -> Array:
    """[rows, outputs], for a path or a DataFrame. A model of the user's own needs its `model.name`."""
    model, description = TableModel.load(folder, network), read_json(folder / DESCRIPTION)
    with TemporaryDirectory() as scratch:
        records, _ = TableModality.read_new(Data(path=table), model, Path(scratch), None)
    batches = torch.from_numpy(records.store[records.rows]).split(_ROWS_AT_ONCE)
    return objective_named(description["task"]).activate(torch.cat([*map(model, batches)]), description)

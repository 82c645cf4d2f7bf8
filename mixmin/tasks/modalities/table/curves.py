"""How each column moves a model's outputs."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from mixmin.evaluation.measure import Entries
from mixmin.models.table_models import TableModel

_ROWS, _CELLS, _POINTS_A_RAMP, _MOST_CATEGORIES = 64, 4096, 3, 12


def column_curves(before: TableModel, after: TableModel) -> list[Entries]:
    """Partial dependence (Friedman, 2001), which is an additive model's own curve, strongest column first.

    It follows from the two models alone. A curve is [outputs, points] about its mean, and its last point is
    that of a missing value.
    """
    rows, found = after.made_up_inputs(_rows_needed(after)), []
    for at, column in enumerate(after.columns):
        if "categories" in column or not column["ramps"]:
            names = column.get("categories", ["any value"])[:_MOST_CATEGORIES]
            points, entry = np.arange(len(names), dtype=np.float64), {"categories": names}
        else:
            knots = after.knots(at).numpy()
            points = np.interp(
                np.arange(_POINTS_A_RAMP * (len(knots) - 1) + 1) / _POINTS_A_RAMP, range(len(knots)), knots
            )
            entry = {"values": points.tolist()}
        cells = rows.repeat(len(points) + 1, 1, 1)
        cells[:, :, at] = torch.tensor([*points, math.nan])[:, None]
        found.append(
            {"name": column["name"], **entry, "before": _curve(before, cells), "after": _curve(after, cells)}
        )
    return sorted(found, key=lambda own: -np.std(own["after"], axis=1).max())


def _rows_needed(model: TableModel) -> int:
    """Without trees or a network, a column does the same whatever the others hold."""
    has_trees = any(value.any() for name, value in model.state_dict().items() if name.endswith("num_trees"))
    return (
        int(np.clip(_CELLS // len(model.columns), 4, _ROWS)) if has_trees or model.name != "additive" else 1
    )


@torch.no_grad()
def _curve(model: TableModel, cells: Tensor) -> list[list[float]]:
    outputs = (
        model(cells.flatten(0, 1).to(model.table.start.bias.device)).view(*cells.shape[:2], -1).mean(dim=1)
    )
    return (outputs - outputs[:-1].mean(dim=0)).T.double().round(decimals=5).tolist()  # type: ignore[no-any-return]

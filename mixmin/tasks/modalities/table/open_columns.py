"""Columns that only their names declare: how they are read before and after a mechanism has told what they
hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mixmin.data.disk_array import MemoryArray
from mixmin.data.tables.inputs import TEXT_OF
from mixmin.data.tables.values import coder
from mixmin.models.table_models import TableModel
from mixmin.models.table_release import Column
from mixmin.privacy.budget import Budget
from mixmin.privacy.columns import Cells, Found, find_columns
from mixmin.privacy.plan import FINETUNE, RANGES
from mixmin.progress import log
from mixmin.tasks.modalities.table.columns import Known
from mixmin.tasks.modalities.table.knots import TAIL, place
from mixmin.tasks.supervised.sources import Labelled

_FEWEST_RAMPS, _MOST_RAMPS, _WIDEST_TAIL = 4, 8, 0.1


def as_read(known: Known, *, may_change: bool) -> Column:
    """Text in an open column is no fault, unless it is to be a number whatever it holds."""
    if not (known.is_open and may_change) or known.kind == "number":
        return known.column
    return {**known.column, "found": True} | ({"ramps": 0} if known.kind == "category" else {})


def learn_columns(
    model: TableModel, known: Sequence[Known], records: Labelled, budget: Budget, *, may_change: bool
) -> None:
    """Guarantee: `records` reach the model through the budget's `RANGES` and its count alone."""
    places, store = [at for at, own in enumerate(known) if own.is_open], records.store[records.rows]
    units, owners = records.units()
    columns = [
        Cells(
            store[:, at],
            _Texts(records, known[at].column, store[:, at]),
            known[at].kind if may_change else "number",
        )
        for at in places
    ]
    expected = budget.expected_units(FINETUNE, len(units))
    found = dict(
        zip(
            places,
            find_columns(columns, owners, expected, budget.mechanism(RANGES), budget.key(RANGES)),
            strict=True,
        )
    )
    if may_change:
        model.rebuild(
            [_described(known[at], found[at]) if at in found else one for at, one in enumerate(model.columns)]
        )
    for at, own in found.items():
        values, weights = np.append(own.values, np.nan), np.append(own.filled * own.shares, 1 - own.filled)
        place(model, at, values, weights, min(max(own.error, TAIL), _WIDEST_TAIL))
    _tell(model, {at: bool(np.isinf(store[:, at]).any()) for at in places})


def recoded(model: TableModel, known: Sequence[Known], records: Labelled) -> Labelled:
    """With the codes of the columns that were found to hold no numbers, each from its own cell."""
    places = [at for at, own in enumerate(known) if own.is_open and not model.columns[at].get("ramps")]
    if not places:
        return records
    store = records.store[records.rows]
    for at in places:
        code, texts = coder(model.columns[at], "."), list(_Texts(records, known[at].column, store[:, at]))
        codes = {text: code(text) for text in set(texts)}
        # A public set's infinity says that it lacks the column.
        store[:, at] = [
            codes[text] if text else cell for text, cell in zip(texts, store[:, at].tolist(), strict=True)
        ]
    return replace(records, store=MemoryArray(store), rows=np.arange(len(store)))


class _Texts:
    """A column's cells as categories, made when they are asked for."""

    def __init__(self, records: Labelled, column: Column, numbers: NDArray[np.float32]) -> None:
        self._texts, self._numbers = records.attributes.get(TEXT_OF + column["name"]), numbers

    def __iter__(self) -> Iterator[str | None]:
        distinct, places = np.unique(self._numbers + 0.0, return_inverse=True)  # No -0 stands for 0.
        written = [str(one).removesuffix(".0") if np.isfinite(one) else None for one in distinct]
        texts = [None] * len(places) if self._texts is None else self._texts
        return (text or written[at] for text, at in zip(texts, places.tolist(), strict=True))


def _described(known: Known, found: Found) -> Column:
    column = as_read(known, may_change=True)
    if found.categories:
        return {
            "name": column["name"],
            "categories": [*found.categories],
            "flags": len(found.categories),
            "found": True,
        }
    ramps = int(np.clip(0.05 / max(found.error, 1e-9), _FEWEST_RAMPS, _MOST_RAMPS))
    return {**column, "ramps": ramps if len(found.values) else 0}


def _tell(model: TableModel, has_text: dict[int, bool]) -> None:
    """For the operator alone."""
    numbers = {at: model.columns[at] for at in has_text if "categories" not in model.columns[at]}
    if dead := [column["name"] for column in numbers.values() if not column["ramps"]]:
        log.warning(
            "too few units share a category of %s for it to be named, so the model sees only whether the "
            "cell is filled; to use more, list the categories in private.columns or private.dictionary",
            ", ".join(dead),
        )
    found = (model.columns[at] for at in has_text)
    if single := [column["name"] for column in found if len(column.get("categories", ())) == 1]:
        log.warning(
            "only one category of %s could be named; declare the others, or leave fewer columns undeclared",
            ", ".join(single),
        )
    if mixed := [column["name"] for at, column in numbers.items() if column["ramps"] and has_text[at]]:
        log.warning(
            "these columns were found to hold numbers, so their text counts as unknown: %s; if one holds "
            "categories, give it `kind: category`",
            ", ".join(mixed),
        )

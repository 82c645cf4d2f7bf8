"""What each column is. Guarantee: it follows from the config and the public sources, and no private row."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from mixmin.config.data import Public, TableColumn
from mixmin.config.schema import Config
from mixmin.data import cells
from mixmin.data.tables.blocks import Block
from mixmin.data.tables.inputs import TableRows
from mixmin.data.tables.values import near_miss, plain, read_cell
from mixmin.errors import InputError
from mixmin.models.table_joining import MAX_CATEGORIES
from mixmin.models.table_models import TableModel
from mixmin.models.table_network import Column
from mixmin.progress import log
from mixmin.tasks.base import Array

# Even knots suit a column less well than its quantiles do, so a declared range gets more.
_RAMPS, _EVEN_RAMPS = 4, 8
# Rarer categories keep the effect that the public sets give them.
_MOST_FLAGS = 24
_FEWEST_CODES, _LEAST_SHARE_OF_TEXT = 12, 0.05


@dataclass(frozen=True)
class Known:
    column: Column
    """As the model and its export have it."""
    values: Array
    """Numbers, or the indices of categories. There are none if a number's range is yet to be learned."""
    weights: Array


@dataclass
class _Seen:
    """One column's filled cells in all public sets."""

    counts: Counter[float | str] = field(default_factory=Counter)
    spellings: dict[float | str, str] = field(default_factory=dict)
    complaint: str = ""
    """Of its first text, should it be a number's column."""

    def add(self, rows: TableRows, block: Block, name: str) -> None:
        written, places = block.column(rows.names[name], rows.meant)
        values = map(partial(read_cell, decimal=rows.spec.decimal), written)
        texts = []
        for place, (value, count) in enumerate(zip(values, np.bincount(places).tolist(), strict=True)):
            if value == value:
                self.counts[value] += count
                if isinstance(value, str):
                    texts.append(place)
                if isinstance(value, str) or len(self.spellings) <= MAX_CATEGORIES:
                    self.spellings.setdefault(value, cells.text(written[place]))
        if texts and not self.complaint:
            at = int(np.argmax(np.isin(places, texts)))
            cell = cells.text(written[places[at]])
            why = near_miss(cell) or f"{cell!r:.60} is not a number, as other cells are"
            self.complaint = f"{block.locate(block.rows[at])}, column {name!r}: {why}"

    @property
    def holds_categories(self) -> bool:
        """Text among many numbers is more likely a fault, or the wrong decimal mark."""
        text = {value for value in self.counts if isinstance(value, str) and not near_miss(value)}
        if text and not any(map(str.isdigit, "".join(self.spellings.values()))):
            return True  # Its only numbers are yes and no, as in a drug's No, Steady, Up and Down.
        is_common = sum(self.counts[value] for value in text) > _LEAST_SHARE_OF_TEXT * self.counts.total()
        return is_common and len(self.counts) - len(text) <= max(len(text), _FEWEST_CODES)


def survey(config: Config, cache: Path, models: Sequence[TableModel] = ()) -> list[Known]:
    """In the order of the names, so that their order in the config changes nothing."""
    declared = config.private.columns
    seen = {name: _Seen() for name in sorted(declared, key=plain)}
    for set_name, spec in config.public.items():
        if lacking := [*_add(spec, seen, cache)]:
            if len(lacking) == len(seen):
                raise InputError(f"public.{set_name}: it has none of private.columns; give it `aliases`")
            log.warning(
                "public.%s lacks the columns %s; `aliases` renames its own", set_name, ", ".join(lacking)
            )
    return [_known(name, declared[name] or TableColumn(), own, models) for name, own in seen.items()]


def columns_of(models: Sequence[TableModel]) -> list[Known]:
    """All that any of these models reads."""
    names = {plain(column["name"]): column["name"] for model in reversed(models) for column in model.columns}
    return [_known(names[key], TableColumn(), _Seen(), models) for key in sorted(names)]


def _add(spec: Public, seen: dict[str, _Seen], cache: Path) -> Iterator[str]:
    """Yields the columns that the set was expected to have, and has not."""
    rows, found = TableRows(spec, list(seen), cache), set()
    for block in rows:
        for name, spellings in rows.names.items():
            if block.has(spellings):
                found.add(name)
                seen[name].add(rows, block, name)
    yield from (name for name in rows.names if name not in found and rows.may_lack_inputs)


def _known(name: str, declared: TableColumn, seen: _Seen, models: Sequence[TableModel]) -> Known:
    kind = "category" if declared.categories else "number" if declared.range else declared.kind
    theirs = [
        (model, at)
        for model in models
        for at, own in enumerate(model.columns)
        if plain(own["name"]) == plain(name)
    ]
    listed = [category for model, at in theirs for category in model.columns[at].get("categories", ())]
    if kind == "category" or (kind is None and (listed or seen.holds_categories)):
        for rank, category in enumerate(() if declared.categories else listed):
            seen.counts[read_cell(category)] += 1 / (2 + rank)  # type: ignore[assignment]
            seen.spellings.setdefault(read_cell(category), category)
        return _categories(name, declared, seen)
    if seen.complaint:
        hint = f"; if it holds categories, give private.columns.{name} `kind: category`"
        raise InputError(seen.complaint + ("" if kind else hint))
    values, weights = (
        np.array([*seen.counts], dtype=np.float64),
        np.array([*seen.counts.values()], np.float64),
    )
    if declared.range:
        values = np.clip(values, *declared.range)
    if len(values) and np.ptp(values) > 0:
        return Known({"name": name, "ramps": min(_RAMPS, len(values) - 1)}, values, weights)
    if declared.range:
        values = np.linspace(*declared.range, 1024)
        return Known({"name": name, "ramps": _EVEN_RAMPS}, values, np.ones_like(values))
    knots = [own for model, at in theirs if len(own := model.knots(at).double().numpy()) > 1]
    values = np.concatenate([np.empty(0), *knots])
    ramps = min(max(map(len, knots)) - 1, _EVEN_RAMPS) if knots else _RAMPS
    return Known({"name": name, "ramps": ramps}, values, np.ones_like(values))


def _categories(name: str, declared: TableColumn, seen: _Seen) -> Known:
    if declared.categories:
        spellings = {read_cell(category): category for category in declared.categories}
        if len(spellings) < len(declared.categories) or any(value != value for value in spellings):
            raise InputError(
                f"private.columns.{name}.categories: two of them are spellings of one, or one stands for a "
                "missing value, which needs no category"
            )
    else:
        # A category's name is read with a decimal point, whatever its file had.
        spellings = {
            value: written if read_cell(written) == value else str(value)
            for value, written in seen.spellings.items()
        }
    if not spellings:
        raise InputError(
            f"private.columns.{name}: no public set has its categories; list them as `categories`"
        )
    if len(spellings) > MAX_CATEGORIES:
        raise InputError(
            f"private.columns.{name}: it has more than {MAX_CATEGORIES:,} categories; is it an id?"
        )
    order = sorted(spellings, key=lambda value: (-seen.counts[value], str(value)))
    counts = np.array([seen.counts[value] for value in order], dtype=np.float64)
    # A category that only the config names has no public effect, so it needs its flag.
    flags = len(order) if (counts == 0).any() else min(len(order), _MOST_FLAGS)
    column = {"name": name, "categories": [spellings[value] for value in order], "flags": flags}
    return Known(column, np.arange(len(order), dtype=np.float64), counts + math.ulp(1))

"""What each column is. Guarantee: it follows from the config and the public sources, and no private row."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from mixmin.config.data import Public, TableColumn
from mixmin.config.schema import Config
from mixmin.data import cells
from mixmin.data.tables.blocks import Block
from mixmin.data.tables.dictionary import declared_columns
from mixmin.data.tables.inputs import TableRows, raise_all
from mixmin.data.tables.values import as_number, near_miss, plain, read_category
from mixmin.errors import InputError
from mixmin.models.table_models import TableModel
from mixmin.models.table_predict import MAX_CATEGORIES
from mixmin.models.table_release import Column
from mixmin.progress import log
from mixmin.tasks.base import Array

# Even knots suit a column less well than its quantiles do, so a declared range gets more.
_RAMPS, _EVEN_RAMPS = 4, 8
# Rarer categories keep the effect that the public sets give them.
_MOST_FLAGS = 24
_FEWEST_CODES, _FEWEST_MEASURES, _LEAST_SHARE_OF_TEXT = 12, 4, 0.05


@dataclass(frozen=True)
class Known:
    column: Column
    """As the model and its export have it."""
    values: Array
    """Numbers, or the indices of categories."""
    weights: Array
    kind: Literal["number", "category"] | None = None
    """What an open column is declared to hold."""

    @property
    def is_open(self) -> bool:
        """Whether only the private rows can tell what it holds."""
        return not len(self.values)


@dataclass
class _Seen:
    """One column's filled cells in all public sets."""

    numbers: Counter[float] = field(default_factory=Counter)
    texts: Counter[str] = field(default_factory=Counter)
    """Those that are no numbers."""
    counts: Counter[float | str] = field(default_factory=Counter)
    """All of them, as categories."""
    spellings: dict[float | str, str] = field(default_factory=dict)
    complaint: str = ""
    """Of its first text, should it be a number's column."""

    def add(self, rows: TableRows, block: Block, name: str) -> None:
        written, places = block.column(rows.names[name], rows.meant)
        faulty = []
        for place, (cell, count) in enumerate(zip(written, np.bincount(places).tolist(), strict=True)):
            number, category = as_number(cell, rows.spec.decimal), read_category(cell, rows.spec.decimal)
            if isinstance(number, str):
                self.texts[number] += count
                faulty.append(place)
            elif number == number:
                self.numbers[number] += count
            if category == category and (isinstance(category, str) or len(self.counts) <= MAX_CATEGORIES):
                self.counts[category] += count
                if category not in self.spellings:
                    self.spellings[category] = (
                        cells.text(cell) if isinstance(category, float) else str(cell).strip()
                    )
        if faulty and not self.complaint:
            at = int(np.argmax(np.isin(places, faulty)))
            cell = cells.text(written[places[at]])
            why = near_miss(plain(cell)) or f"{cell!r:.60} is not a number, as other cells are"
            self.complaint = f"{block.locate(block.rows[at])}, column {name!r}: {why}"

    @property
    def holds_categories(self) -> bool:
        """Text among many numbers is more likely a fault, or the wrong decimal mark."""
        text = {value: count for value, count in self.texts.items() if not near_miss(value)}
        if text and not any(map(str.isdigit, "".join(self.spellings.values()))):
            return True  # Its only numbers are yes and no, as in a drug's No, Steady, Up and Down.
        if len(self.numbers) <= _FEWEST_MEASURES:  # Then <30 and >30 are bands.
            text |= {one: n for one, n in self.counts.items() if isinstance(one, str) and one[0] in "<>≤≥"}
        is_common = sum(text.values()) > _LEAST_SHARE_OF_TEXT * (self.numbers.total() + self.texts.total())
        return is_common and len(self.numbers) <= max(len(text), _FEWEST_CODES)


def survey(config: Config, cache: Path, models: Sequence[TableModel] = ()) -> list[Known]:
    """In the order of the names, so that their order in the config changes nothing."""
    declared = declared_columns(config.private, cache)
    seen = {name: _Seen() for name in sorted(declared, key=plain)}
    for set_name, spec in config.public.items():
        if lacking := [*_add(spec, seen, cache)]:
            if len(lacking) == len(seen):
                raise InputError(f"public.{set_name}: it has none of private.columns; give it `aliases`")
            log.warning(
                "public.%s lacks the columns %s; `aliases` renames its own", set_name, ", ".join(lacking)
            )
    found, faults, theirs = [], [], _by_name(models)
    for name, own in seen.items():
        try:
            found.append(_known(name, declared[name], own, theirs.get(plain(name), [])))
        except InputError as error:
            faults.append(str(error))
    raise_all(faults)
    return found


def _by_name(models: Sequence[TableModel]) -> dict[str, list[tuple[TableModel, int]]]:
    found: dict[str, list[tuple[TableModel, int]]] = {}
    for model in models:
        for at, column in enumerate(model.columns):
            found.setdefault(plain(column["name"]), []).append((model, at))
    return found


def columns_of(models: Sequence[TableModel]) -> list[Known]:
    """All that any of these models reads."""
    return [
        _known(own[0][0].columns[own[0][1]]["name"], TableColumn(), _Seen(), own)
        for _, own in sorted(_by_name(models).items())
    ]


def _add(spec: Public, seen: dict[str, _Seen], cache: Path) -> Iterator[str]:
    """Yields the columns that the set was expected to have, and has not."""
    rows, found = TableRows(spec, list(seen), cache), set()
    for block in rows:
        for name, spellings in rows.names.items():
            if block.has(spellings):
                found.add(name)
                seen[name].add(rows, block, name)
    yield from (name for name in rows.names if name not in found and rows.may_lack_inputs)


def _known(name: str, declared: TableColumn, seen: _Seen, theirs: Sequence[tuple[TableModel, int]]) -> Known:
    """`theirs` are the models that have the column, each with its place there."""
    kind = "category" if declared.categories else "number" if declared.range else declared.kind
    listed = [category for model, at in theirs for category in model.columns[at].get("categories", ())]
    if kind == "category" or (kind is None and (listed or seen.holds_categories)):
        for rank, category in enumerate(() if declared.categories else listed):
            seen.counts[read_category(category)] += 1 / (2 + rank)  # type: ignore[assignment]
            seen.spellings.setdefault(read_category(category), category)
        return _categories(name, declared, seen, from_models=bool(listed))
    if seen.complaint:
        hint = f"; if it holds categories, give private.columns.{name} `kind: category`"
        raise InputError(seen.complaint + ("" if kind else hint))
    values, weights = (np.array([*own], dtype=np.float64) for own in (seen.numbers, seen.numbers.values()))
    if declared.range:
        values = np.clip(values, *declared.range)
    if len(values) and np.ptp(values) > 0:
        return Known({"name": name, "ramps": min(_RAMPS, len(values) - 1)}, values, weights)
    if declared.range:
        values = np.linspace(*declared.range, 1024)
        return Known({"name": name, "ramps": _EVEN_RAMPS}, values, np.ones_like(values))
    if len(values) and values[0] == 1:  # A tick, which is otherwise left blank or 0.
        return Known({"name": name, "ramps": _RAMPS}, np.array([0.0, 1.0]), np.array([1e-3, 1]))
    knots = [own for model, at in theirs if len(own := model.knots(at).double().numpy()) > 1]
    # Each model's knots are its quantiles, so the median of theirs is a better guess at ours than any one.
    ramps = min(max(map(len, knots)) - 1, _EVEN_RAMPS) if knots else _RAMPS
    levels = [np.interp(np.linspace(0, 1, ramps + 1), np.linspace(0, 1, len(own)), own) for own in knots]
    values = np.median(levels, axis=0) if knots else np.empty(0)
    found = (
        {"found": True}
        if knots and not kind and any(model.columns[at].get("found") for model, at in theirs)
        else {}
    )
    return Known({"name": name, "ramps": ramps} | found, values, np.ones_like(values), kind)


def _categories(name: str, declared: TableColumn, seen: _Seen, *, from_models: bool) -> Known:
    if declared.categories:
        spellings = {read_category(category): category for category in declared.categories}
        if len(spellings) < len(declared.categories) or any(value != value for value in spellings):
            raise InputError(
                f"private.columns.{name}.categories: two of them are spellings of one, or one stands for a "
                "missing value, which needs no category"
            )
    else:
        # A category's name is read with a decimal point, whatever its file had.
        spellings = {
            value: written if read_category(written) == value else str(value)
            for value, written in seen.spellings.items()
        }
        if not from_models and not any("+" in written for written in spellings.values()):
            spellings.pop("-", None)  # Only beside + is a dash a result.
    if not spellings:
        return Known({"name": name, "ramps": _RAMPS}, np.empty(0), np.empty(0), "category")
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

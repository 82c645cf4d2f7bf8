"""Predictions of a table's model, without torch. The code in a release is never run."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from mixmin.config.data import MAX_COLUMNS, Data
from mixmin.config.names import DESCRIPTION, import_factory, names_code
from mixmin.data import cells
from mixmin.data.tables import values
from mixmin.data.tables.inputs import Coded, TableRows
from mixmin.errors import InputError, explained
from mixmin.models.own_code import SOURCE, WEIGHTS, require_code
from mixmin.models.table_release import Array, Loaded, activate, read_weights
from mixmin.progress import log

MAX_CATEGORIES = 10_000
_MOST_NUMBERS = 10**9


class Applied(NamedTuple):
    outputs: Array
    locations: list[str]
    kept: dict[str, list[str]]


def network_name(described: Mapping[str, Any], named: str | None) -> str:
    """`named` is the config's `model.name`."""
    if described["built_in"]:
        return str(described["factory"])
    if named is None or not names_code(named):
        require_code(described)
        raise InputError(
            f"this model is defined by its own {SOURCE}, and mixmin runs only code that a config names; "
            f"read that file, then use a config whose model.name is PATH/{SOURCE}:{described['factory']}"
        )
    return named


def load_table(read: Callable[[str], bytes], named: str | None = None) -> Loaded:
    """`read` gives the model's files by name."""
    with explained("cannot load the model"):
        require_plausible(described := json.loads(read(DESCRIPTION)))
        name = network_name(described, named)
        factory = None if described["built_in"] else import_factory(name, "model.name")
        model = Loaded(described, read_weights(read(WEIGHTS)), vars(values), factory)
        model.outputs(np.zeros((1, len(model.columns)), dtype=np.float32))
        return model


def apply_table(
    model: Loaded, table: Any, keep: Sequence[str] | None = None, likely_ids: Sequence[str] = ()
) -> Applied:
    """For a path or a DataFrame. Of the `likely_ids` it keeps those that the table has."""
    spec = Data(path=table, decimal=model.description["decimal"], series=model.description.get("series"))
    ids = [*likely_ids, spec.series.record] if spec.series and keep is not None else likely_ids
    locations, kept = list[str](), dict[str, list[str]]()
    with TemporaryDirectory() as scratch:
        rows = TableRows(spec, [one["name"] for one in model.columns], Path(scratch), [*(keep or ()), *ids])
        coded = Coded(rows, model.columns)
        for block in rows:
            coded.add(block)
            if keep is not None:
                for name in dict.fromkeys([*filter(block.has, ids), *keep]):
                    written, places = block.column(name, cells.text)
                    kept.setdefault(name, [""] * len(locations)).extend(written[at] for at in places.tolist())
                locations += map(block.locate, block.rows.tolist())
    for misfit in model.misfits(found := coded.whole()):
        log.warning("%s, %s", spec.path, misfit.text)
    return Applied(model.outputs(found), locations, kept)


def predict_rows(folder: Path, table: Any, network: str | None = None) -> Array:
    """[rows, predictions]."""
    model = load_table(lambda name: (folder / name).read_bytes(), network)
    return activate(apply_table(model, table).outputs, model.description)


class _Column(BaseModel, extra="forbid", strict=True):
    name: str
    ramps: Annotated[int, Field(ge=0, le=64)] = 0
    categories: Annotated[list[str], Field(max_length=MAX_CATEGORIES)] = []
    flags: Annotated[int, Field(ge=0, le=MAX_CATEGORIES)] = 0
    found: bool = False


class _Member(BaseModel, strict=True):
    columns: Annotated[list[_Column], Field(min_length=1, max_length=MAX_COLUMNS)]
    outputs: Annotated[int, Field(ge=1, le=100_000)]


class _Described(BaseModel, strict=True):
    members: Annotated[list[_Member], Field(max_length=1000)]
    decimal: Literal[".", ","]
    width: Annotated[int, Field(ge=1, le=65_536)]


def require_plausible(described: Mapping[str, Any]) -> None:
    """Before anything is built, since a description may come from anywhere."""
    own = {"columns": described["columns"], "outputs": len(described["classes"])}
    width = described["args"].get("width", 1) if described["built_in"] else 1
    found = _Described.model_validate(
        {"members": [own, *described.get("members", ())], "decimal": described["decimal"], "width": width}
    )
    sizes = (
        (3200 + sum(one.ramps + one.flags + len(one.categories) for one in member.columns))
        * (member.outputs + width)
        for member in found.members
    )
    if sum(sizes) > _MOST_NUMBERS:
        raise ValueError("it describes a model that is too large")

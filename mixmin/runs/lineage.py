"""What a result owes to private data. Learned weights, backbones and models each carry their whole lineage,
so a run that starts from one needs nothing else to state its guarantee."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from mixmin.config.names import DESCRIPTION
from mixmin.config.section import Share, Text
from mixmin.errors import InputError, explained
from mixmin.migration import read_pretraining
from mixmin.models.stored import StoredModel
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.statement import Inherited
from mixmin.runs.folder import PRETRAINING, STATEMENT
from mixmin.storage import digest, read_json, write_json

LINEAGE = "lineage.json"


@dataclass(frozen=True)
class Origin:
    """One run's training on private data, without that of its starts. Its ids depend on no record."""

    data_set: Text
    """From the ledger's key, so that only that ledger knows it. Without privacy, a hash of the name."""
    charge: str
    """Tells apart two runs that are otherwise alike, so that each counts, and none counts twice."""
    epsilon: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None
    """None without a guarantee, and then `charge` is empty."""
    delta: Share
    """0 where ε is, and nowhere else."""
    unit: Text
    cohort: str = ""
    """Names an update."""
    excludes: tuple[str, ...] = ()
    """Of an update: the charges of earlier updates and of its past, which read none of its units."""

    def as_json(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in asdict(self).items()
            if self.cohort or key not in ("cohort", "excludes")
        }

    def may_share_units(self, other: Origin) -> bool:
        """Of an update, with a run on the same data."""
        return other.charge not in self.excludes and self.charge not in other.excludes


Lineage = tuple[Origin, ...]
"""Nearest first."""


def keyed_id(split_key: SecretKey, *labels: str) -> str:
    return split_key.derive("lineage", *labels).material[:16].hex()


def non_private_id(name: str) -> str:
    return digest("without privacy", name)


def is_private(lineage: Lineage) -> bool:
    return all(origin.epsilon is not None for origin in lineage)


def stored_lineage(stored: StoredModel) -> Lineage:
    """A model with none of mixmin's files passes for public."""
    folder = stored.folder
    if not stored.has(LINEAGE):
        if any((folder / name).exists() for name in (DESCRIPTION, PRETRAINING, STATEMENT)):
            raise InputError(
                f"model.name: {folder / LINEAGE} is missing, so nothing says what data it has seen"
            )
        return ()
    with explained(f"model.name: {folder / PRETRAINING} is damaged"):
        is_public = (folder / PRETRAINING).exists() and not read_pretraining(folder / PRETRAINING)[
            "has_lineage"
        ]
    return stated_lineage(folder / LINEAGE, folder / STATEMENT, may_be_empty=is_public)


def stated_lineage(path: Path, statement: Path, *, may_be_empty: bool = False) -> Lineage:
    """The lineage in `path`, which must hold no less than the statement beside it does, if there is one."""
    lineage = _read_origins(path)
    with explained(f"{statement} is damaged"):
        stated = _stated_epsilon(read_json(statement)) if statement.exists() else 0
    if not (lineage or may_be_empty) or not stated <= _total_epsilon(lineage) * (1 + 1e-9):
        raise InputError(f"{path} is damaged: the model has seen more private data than it lists")
    return lineage


def _total_epsilon(lineage: Lineage) -> float:
    return sum(math.inf if origin.epsilon is None else origin.epsilon for origin in dict.fromkeys(lineage))


def _stated_epsilon(statement: dict[str, Any]) -> float:
    """Over all data sets."""
    others = [start for start in statement["starts_from"] if not start["same_data"]]
    parts = others if statement.get("merged") else (statement, *others)
    return sum(part["epsilon"] if part["private"] else math.inf for part in parts)


def inherited_guarantees(lineage: Iterable[Origin], own_ids: set[str]) -> tuple[Inherited, ...]:
    """One for each data set, with the sums of ε and δ over the runs that its worst-off unit can meet."""
    by_data_set: dict[str, list[Origin]] = {}
    for origin in dict.fromkeys(lineage):
        if origin.epsilon != 0:
            by_data_set.setdefault(origin.data_set, []).append(origin)
    return tuple(
        Inherited(
            private=runs[0].epsilon is not None,
            epsilon=runs[0].epsilon and max(sum(run.epsilon or 0 for run in met) for met in _histories(runs)),
            delta=max(sum(run.delta for run in met) for met in _histories(runs)),
            unit=runs[0].unit,
            same_data=data_set in own_ids,
        )
        for data_set, runs in by_data_set.items()
    )


def _histories(runs: list[Origin]) -> list[list[Origin]]:
    of_updates = ([other for other in runs if run.may_share_units(other)] for run in runs if run.cohort)
    return [[run for run in runs if not run.cohort], *of_updates]


def read_lineage(path: Path) -> Lineage:
    """Of something that was learned from private data: from a model's lineage.json, or from weights.json."""
    lineage = _read_origins(path)
    if not lineage or (read_json(path).get("private") is False and lineage[0].epsilon is not None):
        raise InputError(f"{path} is damaged: its lineage lacks the run that made it")
    return lineage


def _read_origins(path: Path) -> Lineage:
    try:
        lineage = TypeAdapter(Lineage).validate_json(json.dumps(read_json(path).get("lineage")), strict=True)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, ("lineage", *fault["loc"])))
        raise InputError(f"{path} is damaged: {place}: {fault['msg']}") from error
    if any((origin.epsilon is None) != (not origin.charge) for origin in lineage):
        raise InputError(
            f"{path} is damaged: its lineage has an ε without a charge, or a charge without an ε"
        )
    if any((origin.epsilon == 0) != (origin.delta == 0) for origin in lineage):
        raise InputError(f"{path} is damaged: its lineage has a run with only one of ε and δ at 0")
    return lineage


def as_entry(lineage: Iterable[Origin]) -> dict[str, Any]:
    return {"lineage": [origin.as_json() for origin in dict.fromkeys(lineage)]}


def write_lineage(folder: Path, lineage: Iterable[Origin]) -> None:
    write_json(folder / LINEAGE, {"format": 1} | as_entry(lineage))

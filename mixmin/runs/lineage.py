"""What a result owes to private data. Learned weights, backbones and models each carry their whole lineage,
so a run that starts from one needs nothing else to state its guarantee."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mixmin.config.schema import Config
from mixmin.errors import InputError, PrivacyRefusal
from mixmin.models.names import DESCRIPTION, hub_file, local_folder
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.statement import Inherited
from mixmin.runs.folder import RunFolder
from mixmin.storage import digest, read_json, write_json

LINEAGE = "lineage.json"


@dataclass(frozen=True)
class Origin:
    """One run's training on private data, without that of its starts. Its marks depend on no record."""

    data_set: str
    """From the ledger's key, so that only that ledger knows it. Without privacy, a hash of the name."""
    charge: str
    """Tells apart two runs that are otherwise alike, so that each counts, and none counts twice."""
    epsilon: float | None
    """None without a guarantee."""
    delta: float
    unit: str


Lineage = tuple[Origin, ...]
"""Nearest first."""


def mark(split_key: SecretKey, *labels: str) -> str:
    return split_key.derive("lineage", *labels).material[:16].hex()


def exposed_mark(config: Config) -> str:
    return digest("without privacy", config.private.name)


def starting_lineage(config: Config) -> Lineage:
    """Of the starting model, if mixmin made it."""
    name = config.model.name
    if not config.model.pretrained or (file := _lineage_file(name)) is None:
        return ()
    lineage = read_lineage(file)
    if config.not_private_because is None and exposed_mark(config) in (one.data_set for one in lineage):
        raise PrivacyRefusal(
            f"model.name: {name}, or a model that it started from, was trained on {config.private.name!r} "
            "without privacy, so no model that starts from it can have a guarantee for that data"
        )
    if file.resolve().is_relative_to(RunFolder.of(config).release.resolve()):
        raise InputError(f"model.name: this run would replace its own start, {name}; give it another output")
    return lineage


def _lineage_file(name: str) -> Path | None:
    if (folder := local_folder(name)) is None:
        return hub_file(name, LINEAGE)
    if not folder.exists():
        raise InputError(f"model.name: there is no folder {folder}")
    if (folder / LINEAGE).exists():
        return folder / LINEAGE
    if (folder / DESCRIPTION).exists():
        raise InputError(f"model.name: {folder / LINEAGE} is missing, so nothing says what data it has seen")
    return None


def inherited_guarantees(lineage: Iterable[Origin], own_marks: set[str]) -> tuple[Inherited, ...]:
    """One for each data set, with the sums of its runs' ε and δ."""
    by_data_set: dict[str, list[Origin]] = {}
    for origin in dict.fromkeys(lineage):
        by_data_set.setdefault(origin.data_set, []).append(origin)
    return tuple(
        Inherited(
            private=runs[0].epsilon is not None,
            epsilon=runs[0].epsilon and sum(run.epsilon or 0 for run in runs),
            delta=sum(run.delta for run in runs),
            unit=runs[0].unit,
            same_data=data_set in own_marks,
        )
        for data_set, runs in by_data_set.items()
    )


def read_lineage(path: Path) -> Lineage:
    """From lineage.json or weights.json."""
    try:
        return tuple(Origin(**origin) for origin in read_json(path).get("lineage", ()))
    except TypeError as error:
        raise InputError(f"{path} is damaged: its lineage cannot be read") from error


def as_entry(lineage: Iterable[Origin]) -> dict[str, Any]:
    return {"lineage": [asdict(origin) for origin in dict.fromkeys(lineage)]}


def write_lineage(folder: Path, lineage: Iterable[Origin]) -> None:
    write_json(folder / LINEAGE, {"format": 1} | as_entry(lineage))

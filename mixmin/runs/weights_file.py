"""What weights.json holds."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

from mixmin.config.schema import Config
from mixmin.errors import InputError
from mixmin.runs.folder import WEIGHTS
from mixmin.runs.lineage import as_entry, read_lineage
from mixmin.runs.stored_config import StoredConfig
from mixmin.storage import digest, read_json, write_json

Table = dict[str, dict[str, float]]
"""{output: {source: weight}}. The output of a single vector is "all"."""


def with_pinned_commit(config: Config, release: Path) -> Config:
    """The config with the Hub commit that the release's weights name, so that all stages start from it."""
    try:
        pinned = read_json(release / WEIGHTS).get("start")
    except InputError:
        return config
    if not pinned or pinned["name"] != _name_of_model(config):
        return config
    model = {
        "name": config.model.name.partition("@")[0],
        "args": config.model.args | {"revision": pinned["commit"]},
    }
    return config.model_copy(update={"model": config.model.model_copy(update=model)})


def pin(config: Config, commit: str | None) -> dict[str, object]:
    return {"start": {"name": _name_of_model(config), "commit": commit}} if commit else {}


def _name_of_model(config: Config) -> str:
    return digest(config.model.name, config.model.args.get("revision"))


def write_weights(path: Path, config: Config, table: Table, **further: object) -> None:
    origin = {"private": config.not_private_because is None, "method": config.mixture.method}
    # Weights that cost nothing bind no later stage to their settings.
    kept = StoredConfig.of(config).for_pretraining() if config.mixture.method == "learned" else StoredConfig()
    write_json(path, {"format": 1, **origin, "weights": table, **further, "config": asdict(kept)})


def read_uncapped(path: Path) -> Table:
    content = read_json(path)
    table: Any = content.get("before_cap", content.get("weights"))
    rows = table.values() if isinstance(table, dict) else [None]
    if not all(
        isinstance(row, dict) and all(isinstance(value, int | float) for value in row.values())
        for row in rows
    ):
        raise InputError(f"{path} is damaged: its weights must be numbers, by output and then by source")
    return dict(table)


def were_learned(path: Path) -> bool:
    return path.exists() and bool(read_json(path).get("method", "learned") == "learned")


def learned_digest(path: Path) -> str | None:
    """Of what the learner gave, so that the cap may change without a new charge."""
    return digest(read_uncapped(path), as_entry(read_lineage(path))) if were_learned(path) else None

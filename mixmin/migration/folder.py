"""A run's private/ folder."""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mixmin.config.schema import Config
from mixmin.migration.settings import DEFAULTS, NAMES, converted, stored_config
from mixmin.storage import digest, read_json, replacing, write_json

_RELEASES = ("release", "not-private")
_OLD_DEFAULTS = "has_the_defaults_of_format_1"


def migrate_folder(config: Config) -> None:
    """For the holder of the folder's lock. run.json changes last, and each step before it can be repeated,
    so a kill loses nothing. What is rewritten is first copied to private/format-1."""
    private = config.output / "private"
    state = private / "run.json"
    has_state = state.exists()
    if has_state and read_json(state, newest_format=2)["format"] != 1:
        return
    for name in _RELEASES:
        sweep = private / "sweep" / f"{name}.json"
        is_old_sweep = sweep.exists() and read_json(sweep, newest_format=2)["format"] == 1
        has_run = has_state and any(
            path.exists() for path in (config.output / name, private / "checkpoints" / name)
        )
        if has_run or is_old_sweep:
            write_json(private / "config" / f"{name}.json", {"format": 2, _OLD_DEFAULTS: True})
        if is_old_sweep:
            _migrate_sweep(private, sweep, has_winner=(config.output / name / "selection.json").exists())
    if has_state:
        _back_up(private, state)
        kept = {key: value for key, value in read_json(state).items() if key != "version"}
        write_json(state, kept | {"format": 2})


def read_stored_config(path: Path, config: Config) -> dict[str, Any]:
    """Some defaults of format 1 followed from other keys, and whichever config opens the folder first need
    not be the one that ran."""
    content = read_json(path, newest_format=2)
    return stored_config(config) if content.get(_OLD_DEFAULTS) else content


def candidate_folder(
    sweep: Path, kind: str, config: Config, settings: Mapping[str, str], data: Mapping[str, str]
) -> Path | None:
    """The folder in which a sweep of format 1 made the `weights` or the `model` of these settings."""
    before = {
        key: value
        for key, value in settings.items()
        if key not in DEFAULTS or value != json.dumps(DEFAULTS[key])
    }
    sets = {"private": config.private, **{f"public.{name}": spec for name, spec in config.public.items()}}
    before |= {f"{name}.blank": json.dumps(spec.blank) for name, spec in sets.items() if spec.blank}
    if kind == "model":
        before.setdefault("mixture.max_repeats", "None")
    for order in ("", ", in any order"):
        digests = {name: data[NAMES[name + order]] for name in ("the private data", "the public data")}
        if (folder := sweep / f"{kind}-{digest(before, digests)[:16]}").exists():
            return folder
    return None


def _migrate_sweep(private: Path, state: Path, *, has_winner: bool) -> None:
    candidates = sorted(folder.name for folder in state.parent.glob("model-*"))
    # Version 0.1 did not note which models its winner had beaten.
    noted = [read_json(path)["candidates"] for path in state.parent.glob("*/compared.json")]
    if has_winner and all(names == candidates for names in noted):
        for name in candidates:
            write_json(state.parent / name / "compared.json", {"format": 1, "candidates": candidates})
    _back_up(private, state)
    inputs = converted(read_json(state)["inputs"], ())
    write_json(state, {"format": 2, "inputs": inputs, "candidates": candidates})


def _back_up(private: Path, file: Path) -> None:
    with replacing(private / "format-1" / file.relative_to(private)) as partial:
        shutil.copyfile(file, partial)

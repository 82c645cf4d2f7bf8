"""The stamp that says what a backbone was pretrained from. All of it is public."""

from __future__ import annotations

from pathlib import Path

from mixmin.runs.folder import BACKBONE
from mixmin.runs.inputs import PUBLIC_DATA, Inputs, changes, settings
from mixmin.runs.run import Run
from mixmin.runs.weights import uncapped_table
from mixmin.storage import digest, read_json, write_json

_STAMP = "pretraining.json"


def pretraining_inputs(run: Run) -> Inputs:
    cap = run.config.mixture.max_repeats
    return (
        settings(run.config, "pretrain")
        | {PUBLIC_DATA: run.task.public_digest, "the mixture": digest(uncapped_table(run))}
        | ({"mixture.max_repeats": str(cap)} if cap else {})
    )


def stamp(folder: Path, run: Run) -> None:
    """Values are hashed, since a user's arguments may name files."""
    private = run.config.not_private_because is None
    write_json(folder / _STAMP, {"format": 1, "private": private, "inputs": _hashed(pretraining_inputs(run))})


def changes_since_pretraining(run: Run) -> list[str] | None:
    """What differs from when the release's backbone was made, or None if there is none."""
    path = run.folder.release / BACKBONE / _STAMP
    return changes(read_json(path)["inputs"], _hashed(pretraining_inputs(run))) if path.exists() else None


def _hashed(inputs: Inputs) -> Inputs:
    return {key: digest(value)[:12] for key, value in inputs.items()}

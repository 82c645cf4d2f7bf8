"""The stamp that says what a backbone was pretrained from. All of it is public."""

from __future__ import annotations

from pathlib import Path

from mixmin.runs.folder import BACKBONE, STAMP
from mixmin.runs.inputs import PUBLIC_DATA, Inputs, changes, settings
from mixmin.runs.lineage import as_entry, write_lineage
from mixmin.runs.run import Run
from mixmin.runs.weights import backbone_lineage, uncapped_table
from mixmin.storage import digest, read_json, write_json


def pretraining_inputs(run: Run) -> Inputs:
    cap, lineage = run.config.mixture.max_repeats, backbone_lineage(run)
    return (
        settings(run.config, "pretrain")
        | {PUBLIC_DATA: run.task.public.digest, "the mixture": digest(uncapped_table(run))}
        | ({"mixture.max_repeats": str(cap)} if cap else {})
        | ({"the lineage": digest(as_entry(lineage))} if lineage else {})
    )


def stamp(folder: Path, run: Run, inputs: Inputs) -> None:
    """Values are hashed, since a user's arguments may name files."""
    content = {
        "format": 1,
        "private": run.config.not_private_because is None,
        "inputs": _hashed(inputs),
    }
    write_json(folder / STAMP, content)
    write_lineage(folder, backbone_lineage(run))


def changes_since_pretraining(run: Run, backbone: Path | None = None) -> list[str] | None:
    """What differs from when a backbone was made, by default the release's, or None if there is none."""
    path = (backbone or run.folder.release / BACKBONE) / STAMP
    if not path.exists():
        return None
    stamped = read_json(path)
    changed = changes(stamped["inputs"], _hashed(pretraining_inputs(run)))
    return changed + ["whether the run is private"] * (
        stamped["private"] != (run.config.not_private_because is None)
    )


def _hashed(inputs: Inputs) -> Inputs:
    return {key: digest(value)[:12] for key, value in inputs.items()}

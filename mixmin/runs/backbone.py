"""A backbone, and the record in it of what it was pretrained from. All of that is public."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from mixmin.runs.fingerprint import PRETRAIN, Fingerprint, changes, of_public, settings
from mixmin.runs.folder import PRETRAINING
from mixmin.runs.lineage import as_entry, write_lineage
from mixmin.runs.weights import backbone_lineage, uncapped_table
from mixmin.storage import digest, digest_files, read_json, replacing, write_json

if TYPE_CHECKING:
    from mixmin.runs.run import Run
    from mixmin.runs.stage import Stage


def pretraining_fingerprint(run: Run) -> Fingerprint:
    cap, lineage = run.config.mixture.max_repeats, backbone_lineage(run)
    return (
        settings(run.config, PRETRAIN)
        | of_public(run.task.public)
        | {"the mixture": digest(uncapped_table(run))}
        | ({"mixture.max_repeats": str(cap)} if cap else {})
        | ({"the lineage": digest(as_entry(lineage))} if lineage else {})
    )


def write_backbone(stage: Stage, model: object, folder: Path) -> None:
    run = stage.run
    run.task.save(model, folder)
    is_private = run.config.not_private_because is None
    write_json(
        folder / PRETRAINING,
        {"format": 1, "private": is_private, "inputs": _hashed(stage.status.fingerprint)},
    )
    write_lineage(folder, backbone_lineage(run))


def changes_since_pretraining(run: Run, backbone: Path | None = None) -> list[str] | None:
    """What differs from when a backbone was made, by default the release's, or None if there is none."""
    path = (backbone or run.backbone) / PRETRAINING
    if not path.exists():
        return None
    stored, is_private = read_json(path), run.config.not_private_because is None
    changed = changes(stored["inputs"], _hashed(pretraining_fingerprint(run)), finished=True)
    return changed + ["whether the run is private"] * (stored["private"] != is_private)


def keep_backbone(run: Run) -> None:
    """What finetuning pays for is tied to this very backbone, which pretraining may not give again."""

    def copy() -> None:
        if not (kept := run.folder.kept_backbone(digest_files(run.backbone))).exists():
            with replacing(kept) as partial:
                shutil.copytree(run.backbone, partial, copy_function=shutil.copyfile)

    run.ranks.from_leader(copy)


def added_files(run: Run, finetuned_on: str) -> list[str]:
    """Those in the release's backbone that the one with this digest did not have. Its model has the same."""
    for original in (run.folder.kept_backbone(finetuned_on), run.model):
        if original.exists():
            added = {path.name for path in run.backbone.iterdir() if not (original / path.name).exists()}
            return sorted(added - {PRETRAINING})
    return []


def _hashed(fingerprint: Fingerprint) -> Fingerprint:
    """A user's arguments may name files."""
    return {key: digest(value)[:12] for key, value in fingerprint.items()}

"""A backbone, and the record in it of what it was pretrained from. All of that is public."""

from __future__ import annotations

import shutil
from pathlib import Path

from mixmin.migration import read_pretraining
from mixmin.runs.fingerprint import (
    PRETRAIN,
    THE_LINEAGE,
    THE_MIXTURE,
    Fingerprint,
    changes,
    of_public,
    settings,
)
from mixmin.runs.folder import PRETRAINING
from mixmin.runs.lineage import as_entry
from mixmin.runs.run import Run
from mixmin.runs.weights import backbone_lineage, uncapped_table
from mixmin.storage import digest, digest_files, replacing


def pretraining_fingerprint(run: Run) -> Fingerprint:
    return (
        settings(run.config, PRETRAIN)
        | of_public(run.task.public)
        | {THE_MIXTURE: digest(uncapped_table(run)), THE_LINEAGE: digest(as_entry(backbone_lineage(run)))}
    )


def changes_since_pretraining(run: Run, backbone: Path | None = None) -> list[str] | None:
    """What differs from when a backbone was made, by default the release's, or None if there is none."""
    path = (backbone or run.backbone) / PRETRAINING
    if not path.exists():
        return None
    stored, is_private = read_pretraining(path), run.config.not_private_because is None
    changed = changes(stored["inputs"], hashed(pretraining_fingerprint(run)), finished=True)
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


def hashed(fingerprint: Fingerprint) -> Fingerprint:
    """A user's arguments may name files."""
    return {key: digest(value)[:12] for key, value in fingerprint.items()}

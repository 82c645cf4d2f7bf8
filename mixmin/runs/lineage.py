"""The guarantees that a run inherits when it starts from another run's model."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from mixmin.config.schema import Config
from mixmin.errors import InputError, PrivacyRefusal
from mixmin.models.names import DESCRIPTION, local_folder
from mixmin.privacy.statement import Inherited
from mixmin.runs.folder import STAMP, STATEMENT, WEIGHTS
from mixmin.runs.weights import learned_digest
from mixmin.storage import digest_files, read_json


def inherited_guarantees(config: Config, paid_for: Collection[str | None] = ()) -> tuple[Inherited, ...]:
    """Of the starting model and of those that it started from, nearest first.

    `paid_for` are the ledger's outputs for this run's data set, and tell which starts came from it.
    """
    folder = local_folder(config.model.name)
    path = (
        _statement_of(folder)
        if folder and config.model.pretrained and (folder / DESCRIPTION).exists()
        else None
    )
    if folder is None or path is None:
        return ()
    stated = read_json(path)
    if stated.get("data_set") == config.private.name and config.not_private_because is None:
        raise PrivacyRefusal(
            f"model.name: {folder} was trained on {config.private.name!r} without privacy, so no model that "
            "starts from it can have a guarantee for that data"
        )
    output = digest_files(folder) if path.parent == folder else learned_digest(folder.parent / WEIGHTS)
    # A statement's ε already includes its starts from the same data.
    earlier = [one for one in stated.get("starts_from", ()) if not one["same_data"]]
    return tuple(
        Inherited(
            one["private"],
            one["epsilon"],
            one["delta"],
            one["unit"],
            one["digest"] if one["private"] else None,
            one["private"] and one["digest"] in paid_for,
        )
        for one in (stated | {"digest": stated.get("selection", output)}, *earlier)
    )


def _statement_of(folder: Path) -> Path | None:
    """A model carries its statement. A backbone's is that of the release around it."""
    if not (folder / STAMP).exists():
        path = folder / STATEMENT
    elif read_json(folder / STAMP).get("from_public_data_alone"):
        return None
    else:
        path = folder.parent / STATEMENT
    if not path.exists():
        raise InputError(
            f"model.name: {folder} owes something to private data, and its statement {path} is missing"
        )
    return path

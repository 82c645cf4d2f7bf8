"""The guarantees that a run inherits when it starts from another run's model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mixmin.config.schema import Config
from mixmin.errors import InputError, PrivacyRefusal
from mixmin.models.names import DESCRIPTION, local_folder
from mixmin.privacy.ledger import Charge
from mixmin.privacy.statement import Inherited
from mixmin.runs.folder import STAMP, STATEMENT, WEIGHTS
from mixmin.runs.weights import learned_digest, were_learned
from mixmin.storage import digest_files, read_json


def inherited_guarantees(config: Config, history: Sequence[Charge] = ()) -> tuple[Inherited, ...]:
    """Of the starting model and of those that it started from, nearest first.

    `history` has the ledger's charges for this run's data set, and tells which starts came from it.
    """
    folder = local_folder(config.model.name)
    if not (folder and config.model.pretrained and (folder / DESCRIPTION).exists()):
        return ()
    if (path := _statement_of(folder)) is None:
        return ()
    stated = read_json(path)
    known = {charge.output for charge in history}
    inherited = tuple(
        Inherited(
            one["private"], one["epsilon"], one["delta"], one["unit"], one["digest"], one["digest"] in known
        )
        for one in _ancestors(folder, stated)
    )
    exposed = stated.get("data_set") == config.private.name or any(
        earlier.same_data and not earlier.private for earlier in inherited
    )
    if exposed and config.not_private_because is None:
        raise PrivacyRefusal(
            f"model.name: {folder}, or a model that it started from, was trained on {config.private.name!r} "
            "without privacy, so no model that starts from it can have a guarantee for that data"
        )
    return inherited


def _ancestors(folder: Path, stated: dict[str, Any]) -> list[dict[str, Any]]:
    starts: list[dict[str, Any]] = stated["starts_from"]
    weights = folder.parent / WEIGHTS
    if "selection" in stated:
        output = stated["selection"]
    elif not (folder / STAMP).exists():
        output = digest_files(folder)
    elif were_learned(weights) or not (weights.exists() and starts):
        output = learned_digest(weights)
    else:
        # Such a backbone owes nothing to its own run's private data, so no ledger would know it.
        return starts
    # A statement's ε already includes its starts from the same data.
    return [stated | {"digest": output}, *(one for one in starts if not one["same_data"])]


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

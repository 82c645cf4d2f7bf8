"""The guarantees that a run inherits when it starts from another run's model."""

from __future__ import annotations

from mixmin.config.schema import Config
from mixmin.errors import PrivacyRefusal
from mixmin.models.names import DESCRIPTION, local_folder
from mixmin.privacy.statement import Inherited
from mixmin.runs.folder import STATEMENT
from mixmin.storage import read_json


def inherited_guarantees(config: Config) -> tuple[Inherited, ...]:
    """Of the starting model and of those that it started from, nearest first."""
    folder = local_folder(config.model.name)
    if folder is None or not config.model.pretrained or not (folder / DESCRIPTION).exists():
        return ()
    # A model carries its statement. A backbone's is that of the release around it.
    path = next((path for path in (folder / STATEMENT, folder.parent / STATEMENT) if path.exists()), None)
    if path is None:
        return ()
    stated = read_json(path)
    if stated.get("data_set") == config.private.name and config.not_private_because is None:
        raise PrivacyRefusal(
            f"model.name: {folder} was trained on {config.private.name!r} without privacy, so no model that "
            "starts from it can have a guarantee for that data"
        )
    return tuple(
        Inherited(one["private"], one["epsilon"], one["delta"], one["unit"])
        for one in (stated, *stated.get("starts_from", ()))
    )

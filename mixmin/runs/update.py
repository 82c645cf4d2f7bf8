"""What differs in the config of an update."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from mixmin.config.data import PublicModel
from mixmin.config.names import DESCRIPTION, import_factory, names_code
from mixmin.config.schema import Config
from mixmin.config.sections import Model, Pretrain
from mixmin.errors import InputError
from mixmin.models.own_code import SOURCE
from mixmin.models.shipped_code import model_code
from mixmin.runs.folder import PREVIOUS
from mixmin.storage import read_json


def as_update(config: Config, previous: Path) -> Config:
    """The last release holds what its own sources gave, so it takes their place. The public sets still show
    what inputs look like."""
    if not config.private.unit:
        raise InputError("private.unit: an update knows people by their ids, so it needs that column")
    changes: dict[str, Any] = {"pretrain": Pretrain(steps=0)}
    if config.task == "causal_lm":
        changes["public"] = {}
    else:
        changes["public_models"] = {PREVIOUS: PublicModel(model=str(previous))}
    if config.input_kind not in ("table", "array"):
        described, given = read_json(previous / DESCRIPTION), config.model.model_dump(exclude_unset=True)
        has_code = described.get("family") == "source" and not described["built_in"]
        name = _named_code(config.model.name, previous / SOURCE) if has_code else str(previous)
        kept = {key: given[key] for key in ("image_size", "max_length") if key in given}
        changes["model"] = Model(name=name, pretrained=True, **kept)
    return config.model_copy(update=changes | {"mixture": type(config.mixture)()})


def _named_code(name: str, code: Path) -> str:
    """Only code that a config names is run: the release's file, or the one from which that was made."""
    if names_code(name):
        file, _, function = name.rpartition(":")
        shipped = code.read_text(encoding="utf-8")
        is_copy = Path(file).is_file() and Path(file).read_text(encoding="utf-8") == shipped
        if is_copy or model_code(import_factory(name, "model.name"), function) == shipped:
            return f"{code}:{function}"
    raise InputError(
        f"model.name: the last release is built by its own code, which an update would run. Read {code}, and "
        "name it, or the file that it came from, as FILE.py:FUNCTION"
    )

"""What differs in the config of a table."""

from __future__ import annotations

from typing import Any

from mixmin.config.sections import Keys


def with_table_keys(keys: dict[str, Any]) -> dict[str, Any]:
    """Its model is `additive`, and its public sets have the private one's column of labels."""
    filled = keys | {"model": _under(keys.get("model", {}), {"name": "additive"})}
    private, public = keys.get("private"), keys.get("public")
    if isinstance(private, dict) and private.get("labels") and isinstance(public, dict):
        filled["public"] = {name: _under(own, {"labels": private["labels"]}) for name, own in public.items()}
    return filled


def check_table(config: Keys) -> None:
    private = config.private
    if not private.columns:
        raise ValueError("private.columns: a table needs the names of its inputs")
    if private.input or private.preset:
        raise ValueError("private: a table's inputs are its `columns`, and it takes no `input` or `preset`")
    if config.model.pretrained:
        raise ValueError(
            "model: a table's model starts from its sources; name a release as public.NAME.model"
        )
    inputs = {_folded(name): name for name in private.columns}
    labels = [private.labels] if isinstance(private.labels, str) else private.labels or ("labels", "label")
    for other, role in [*((name, "holds the labels") for name in labels), (private.unit, "is the unit")]:
        if other and _folded(other) in inputs:
            raise ValueError(f"private.columns: {inputs[_folded(other)]!r} {role}, so it cannot be an input")
    for name, public in config.public.items():
        aliases = {_folded(written): _folded(meant) for written, meant in public.aliases.items()}
        for column in public.columns:
            if aliases.get(_folded(column), _folded(column)) not in inputs:
                raise ValueError(
                    f"public.{name}.columns: {column!r} is not in private.columns; `aliases` says which it is"
                )


def _under(section: Any, defaults: dict[str, Any]) -> Any:
    return defaults | section if isinstance(section, dict) else section


def _folded(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())

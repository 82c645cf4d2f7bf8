"""What differs in the config of a table."""

from __future__ import annotations

from typing import Any

from mixmin.config.sections import Keys


def with_shared_keys(keys: dict[str, Any]) -> dict[str, Any]:
    """Some modalities have a model of their own, and public sets have the private one's layout."""
    kind, private, public = keys.get("modality"), keys.get("private"), keys.get("public")
    if kind in ("table", "array"):
        keys = keys | {
            "model": _under(keys.get("model", {}), {"name": "additive" if kind == "table" else "linear"})
        }
    if not (isinstance(private, dict) and isinstance(public, dict)):
        return keys
    shared = ("duration", "event", *(("labels", "series") if kind == "table" else ()))
    layout = {name: private[name] for name in shared if private.get(name)}
    return keys | {"public": {name: _under(own, layout) for name, own in public.items()}}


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
    check_columns(config)
    for name, public in config.public.items():
        aliases = {_folded(written): _folded(meant) for written, meant in public.aliases.items()}
        for column in public.columns:
            if aliases.get(_folded(column), _folded(column)) not in map(_folded, private.columns):
                raise ValueError(
                    f"public.{name}.columns: {column!r} is not in private.columns; `aliases` says which it is"
                )


def check_columns(config: Keys) -> None:
    private = config.private
    inputs = {_folded(name): name for name in private.columns}
    labels = [private.labels] if isinstance(private.labels, str) else private.labels or ("labels", "label")
    for other, role in [
        *((name, "holds the labels") for name in (*labels, private.duration, private.event)),
        (private.unit, "is the unit"),
    ]:
        if other and _folded(other) in inputs:
            raise ValueError(f"private.columns: {inputs[_folded(other)]!r} {role}, so it cannot be an input")


def _under(section: Any, defaults: dict[str, Any]) -> Any:
    return defaults | section if isinstance(section, dict) else section


def _folded(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())

"""A file and its overrides to a checked config, with every path made absolute."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from functools import reduce
from itertools import permutations
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from mixmin.config.document import read_document
from mixmin.config.in_memory import InMemory, is_table, module_in
from mixmin.config.names import DESCRIPTION
from mixmin.config.reference import ANY_NAME, keys
from mixmin.config.schema import Config
from mixmin.errors import InputError, suggest

_HUB_ID = re.compile(r"[\w-]+/[\w.-]+")
_DATA_FILE = re.compile(
    r"\.(parquet|csv|tsv|txt|jsonl?|ndjson|xls[xm]?|gz|bz2|xz|zst|zip|mbox|eml|npz)$", re.IGNORECASE
)


def load_config(
    path: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> Config:
    """Read a YAML config, or a dict of the same keys. `overrides` has dotted keys, such as
    `{"privacy.epsilon": 2}`, and beats it.

    Paths in a file start from its folder, and all others from the working directory.
    """
    if isinstance(path, Mapping):
        settings = _anchored(path, (), Path.cwd())
    elif isinstance(path, str | os.PathLike):
        file = Path(path).expanduser().absolute()
        settings = _anchored(read_document(file), (), file.parent)
    else:
        raise InputError(f"a config is a dict or the path of a YAML file, not a {type(path).__name__}")
    overrides = dict(overrides or {})
    for given, other in permutations(("privacy.epsilon", "privacy.attack_accuracy")):
        if overrides.get(given) is not None:
            overrides.setdefault(other, None)
    for dotted, value in overrides.items():
        *sections, last = place = tuple(dotted.split("."))
        section = settings
        for name in sections:
            if not isinstance(found := section.get(name), dict):
                section[name] = {} if module_in(found) is None else {"name": found}
            section = section[name]
        section[last] = _anchored(value, place, Path.cwd())
    try:
        # A section whose keys are all commented out reads as null.
        return Config.model_validate({name: value for name, value in settings.items() if value is not None})
    except ValidationError as error:
        raise InputError(_explain(error.errors())) from None


def _anchored(value: Any, place: tuple[str, ...], base: Path) -> Any:
    if isinstance(value, Mapping):
        return {key: _anchored(item, (*place, str(key)), base) for key, item in value.items()}
    if (
        isinstance(value, str | os.PathLike)
        and not isinstance(value, InMemory)
        and str(value).strip()
        and (anchor := _ANCHORS.get(_pattern(place)))
    ):
        return anchor(str(value).strip(), base)
    return value


def _file(value: str, base: Path) -> str:
    return os.path.normpath(base / Path(value.replace("\\", "/")).expanduser())


def _data(value: str, base: Path) -> str:
    """`owner/name` is a Hub id unless `owner` is a folder here or `name` is that of a data file."""
    on_hub = _HUB_ID.fullmatch(value) and not _DATA_FILE.search(value)
    return value if on_hub and not (base / value).parent.exists() else _file(value, base)


def _code_or_model(value: str, base: Path) -> str:
    if value.startswith("local-dir:"):
        return _file(value.removeprefix("local-dir:"), base)
    module, colon, factory = value.rpartition(":")
    if colon:
        file = Path(_file(module if module.endswith(".py") else module.replace(".", "/") + ".py", base))
        return f"{file}:{factory}" if module.endswith(".py") or file.is_file() else value
    folder = Path(_file(value, base))
    holds_a_model = any((folder / name).is_file() for name in ("config.json", DESCRIPTION))
    return str(folder) if value.startswith((".", "~")) or holds_a_model else value


def _model(value: str, base: Path) -> str:
    """`owner/name` is a Hub name unless `owner` is a folder here."""
    is_here = value.startswith((".", "~", "/")) or (base / value.partition("/")[0]).is_dir()
    return _file(value, base) if is_here else value


_ANCHORS: dict[str, Callable[[str, Path], str]] = {
    "output": _file,
    "privacy.ledger": _file,
    "compute.cache": _file,
    "private.path": _data,
    "private.test.path": _data,
    "private.image_root": _file,
    "private.exclude": _file,
    "private.dictionary": _file,
    f"public.{ANY_NAME}.path": _data,
    f"public.{ANY_NAME}.image_root": _file,
    f"evaluation.external.{ANY_NAME}.path": _data,
    f"evaluation.external.{ANY_NAME}.image_root": _file,
    f"public.{ANY_NAME}.model": _model,
    "model.name": _code_or_model,
    "proxies.kind": _code_or_model,
}


def _pattern(place: tuple[str, ...]) -> str:
    for section in (("public",), ("private", "columns"), ("evaluation", "external")):
        if place[: len(section)] == section and len(place) > len(section):
            return ".".join((*section, ANY_NAME, *place[len(section) + 1 :]))
    return ".".join(place)


def _explain(errors: list[ErrorDetails]) -> str:
    """One line for each faulty key."""
    known = {key.name: key for key in keys()}
    lines: dict[str, str] = {}
    # A misspelt key is also a missing one, and the misspelling is the cause.
    misspelt = {error["loc"][:-1] for error in errors if error["type"] == "extra_forbidden"}
    # Of the complaints that a union's members make, the deepest is from the member that was meant.
    for error in sorted(errors, key=lambda error: (-len(error["loc"]), error["type"].endswith("_type"))):
        place = tuple(str(part) for part in error["loc"])
        if place[:1] == ("public_models",):
            cause = (
                "a model takes only `aliases`" if error["type"] == "extra_forbidden" else _complaint(error)
            )
            lines[".".join(("public", *place[1:]))] = cause
        elif error["type"] == "extra_forbidden":
            parent = _pattern(place).rpartition(".")[0]
            siblings = [name.rpartition(".")[2] for name in known if name.rpartition(".")[0] == parent]
            lines[".".join(place)] = f"unknown key; {suggest(place[-1], siblings)}"
        elif error["type"] != "missing" or error["loc"][:-1] not in misspelt:
            prefixes = [place[:length] for length in range(len(place) + 1)]
            key = reduce(lambda best, prefix: prefix if _pattern(prefix) in known else best, prefixes)
            lines.setdefault(".".join(key), _complaint(error))
    return "\n".join(f"{key}: {complaint}" if key else complaint for key, complaint in lines.items())


def _complaint(error: ErrorDetails) -> str:
    if error["type"] == "missing":
        return "is required"
    if error["type"] == "value_error":
        return error["msg"].removeprefix("Value error, ")
    if error["type"] in ("model_type", "dict_type"):
        if is_table(error["input"]):
            return 'must hold keys and values; give the data as {"path": data}'
        return f"must hold keys and values, not {error['input']!r:.80}"
    return f"{error['msg'].replace('Input should', 'must')}, not {error['input']!r:.80}"

"""YAML text to plain dicts, lists and strings."""

import codecs
from pathlib import Path
from typing import Any

import yaml

from mixmin.config.values import Unquoted
from mixmin.errors import InputError

MAX_BYTES = 4_000_000
MAX_VALUES = 200_000
MAX_DEPTH = 20
_NULLS = ("", "~", "null", "Null", "NULL")


def read_document(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from error
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is larger than the {MAX_BYTES:,} bytes that a config may have")
    try:
        text = raw.decode(
            "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    # Text copied from a web page or a word processor brings no-break spaces, which YAML takes for letters.
    document = parse_yaml(text.replace("\N{NO-BREAK SPACE}", " "), str(path))
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold keys and values; `mixmin init` writes an example")
    return document


def parse_yaml(text: str, origin: str) -> Any:
    """Parse without guessing types, and refuse a repeated key, of which YAML would silently keep the last."""
    remaining = MAX_VALUES

    def convert(node: yaml.Node, depth: int) -> Any:
        nonlocal remaining
        remaining -= 1
        if remaining < 0 or depth > MAX_DEPTH:
            raise InputError(f"{origin} has more than {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if isinstance(node, yaml.ScalarNode):
            if node.style:
                return node.value
            return None if node.value in _NULLS else Unquoted(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, depth + 1) for item in node.value]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            where = f"{origin}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{where}: a key must be a name")
            if key.value in own:
                raise InputError(f"{where}: {key.value} is given twice")
            if key.value == "<<" and isinstance(value, yaml.MappingNode):
                merged |= convert(value, depth + 1)
            else:
                own[key.value] = convert(value, depth + 1)
        return merged | own

    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
    except RecursionError as error:
        raise InputError(f"{origin} has more than {MAX_DEPTH} levels") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: not valid YAML: {error.problem}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{origin}: not valid YAML: {' '.join(str(error).split())}") from error
    return None if root is None else convert(root, 0)

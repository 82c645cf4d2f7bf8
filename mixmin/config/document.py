"""YAML text to plain dicts, lists and strings."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

import yaml

from mixmin.config.values import Unquoted
from mixmin.errors import InputError

MAX_BYTES = 4_000_000
MAX_VALUES = 200_000
MAX_DEPTH = 20
_NULLS = ("", "~", "null", "Null", "NULL")
_LOADER = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader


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


def as_typed(value: Any) -> str:
    """One line that `parse_yaml` reads back as `value`. A number in quotes would come back as text."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_typed(key)}: {as_typed(own)}" for key, own in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_typed, value)) + "]"
    if isinstance(value, Unquoted) and not re.search(r"[,\[\]{}\n]", value):
        return str(value)
    return json.dumps(value, default=str, ensure_ascii=False)


def parse_yaml(text: str, origin: str) -> Any:
    """Parse without guessing types, and refuse a repeated key, of which YAML would silently keep the last."""
    remaining = MAX_VALUES
    too_large = InputError(f"{origin} has more than {MAX_VALUES:,} values or {MAX_DEPTH} levels")

    def convert(node: yaml.Node, depth: int) -> Any:
        nonlocal remaining
        remaining -= 1
        if remaining < 0 or depth > MAX_DEPTH:
            raise too_large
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
            parents = value.value if isinstance(value, yaml.SequenceNode) else [value]
            if key.value == "<<" and all(isinstance(parent, yaml.MappingNode) for parent in parents):
                for parent in parents:
                    merged = convert(parent, depth + 1) | merged
            else:
                own[key.value] = convert(value, depth + 1)
        return merged | own

    try:
        # Composing a deep or long document takes seconds, and these events come as they are read.
        depth = num_nodes = 0
        for event in yaml.parse(text, Loader=_LOADER):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            num_nodes += isinstance(event, yaml.NodeEvent)
            # Keys are nodes too.
            if depth > MAX_DEPTH or num_nodes > 2 * MAX_VALUES:
                raise too_large
        root = yaml.compose(text, Loader=_LOADER)
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and may meet its own limit first.
            raise too_large from error
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: not valid YAML: {error.problem}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{origin}: not valid YAML: {' '.join(str(error).split())}") from error
    return None if root is None else convert(root, 0)

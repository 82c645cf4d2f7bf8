"""The list of keys, read off the schema, for the help, the docs and hints about misspelt keys."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from mixmin.config.defaults import DEFAULTS
from mixmin.config.schema import Config
from mixmin.config.section import Section

ANY_NAME = "NAME"


@dataclass(frozen=True)
class Key:
    name: str
    description: str
    default: str
    is_section: bool


def keys(section: type[Section] = Config, prefix: str = "") -> Iterator[Key]:
    for name, field in section.model_fields.items():
        if not field.description:  # It is filled in from other keys.
            continue
        inner = _section_in(field.annotation)
        default = "" if prefix + name in DEFAULTS else _default(field)
        yield Key(prefix + name, " ".join((field.description or "").split()), default, inner is not None)
        if inner is not None:
            named = get_origin(field.annotation) is dict
            yield from keys(inner, f"{prefix}{name}.{ANY_NAME}." if named else f"{prefix}{name}.")


def as_markdown() -> str:
    """The tables of docs/config.md."""
    everything = list(keys())
    groups = {"Top level": [key for key in everything if "." not in key.name and not key.is_section]}
    for section in (key for key in everything if "." not in key.name and key.is_section):
        heading = f"{section.name}\n\n{section.description}"
        groups[heading] = [key for key in everything if key.name.startswith(f"{section.name}.")]
    lines = []
    for heading, members in groups.items():
        lines += [f"## {heading}", "", "| Key | Default | Meaning |", "| --- | --- | --- |"]
        for key in members:
            meaning = key.description.replace("|", r"\|")
            lines.append(f"| `{key.name}` | {key.default} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default in (None, {}, ()) or isinstance(field.default, Section):
        return ""
    return str(field.default).lower() if isinstance(field.default, bool) else str(field.default)


if __name__ == "__main__":
    page = Path(sys.argv[1])
    introduction = page.read_text(encoding="utf-8").partition("-->")[0]
    page.write_text(f"{introduction}-->\n\n{as_markdown()}", encoding="utf-8")

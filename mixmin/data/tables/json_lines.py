"""JSON Lines. Each line is parsed by itself, so an id may be a number in one and text in the next."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from mixmin.config.data import Data
from mixmin.data.lines import read_lines, read_text
from mixmin.data.tables.row import Column, Row, Value
from mixmin.errors import InputError


def read_json_lines(path: Path, spec: Data, columns: Sequence[Column]) -> Iterator[Row]:
    filled = ((number, line) for number, line in enumerate(read_lines(path), start=1) if line.strip())
    for index, (number, line) in enumerate(filled):
        if index == 0 and line.lstrip().startswith("["):
            items = _parse(read_text(path), list, f"{path}: give one JSON object a line, or one list of them")
            for at, cells in enumerate(items, start=1):
                if not isinstance(cells, dict):
                    raise InputError(f"{path}, item {at}: each item must be a JSON object")
                yield Row(cells, f"{path}, item {at}", path.parent)
            return
        location = f"{path}, line {number}"
        yield Row(_parse(line, dict, f"{location}: each line must be one JSON object"), location, path.parent)


def _parse(text: str, kind: type[Value], complaint: str) -> Value:
    try:
        parsed = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{complaint} ({error})") from error
    if not isinstance(parsed, kind):
        raise InputError(f"{complaint}, not a {type(parsed).__name__}")
    return parsed


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    cells = dict(pairs)
    if len(cells) < len(pairs):
        raise ValueError("a key is given twice")
    return cells

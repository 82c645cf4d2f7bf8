"""JSON Lines. Each line is parsed by itself, so an id may be a number in one and text in the next."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mixmin.config.data import Data
from mixmin.data.lines import read_lines, read_text
from mixmin.data.tables.row import Column, Row
from mixmin.errors import InputError


def read_json_lines(path: Path, spec: Data, columns: Sequence[Column]) -> Iterator[Row]:
    first = True
    for number, line in enumerate(read_lines(path), start=1):
        if not line.strip():
            continue
        if first and line.lstrip().startswith("["):
            yield from _read_array(path)
            return
        first = False
        place = f"{path}, line {number}"
        try:
            cells = json.loads(line, object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{place}: each line must be one JSON object ({error})") from error
        if not isinstance(cells, dict):
            raise InputError(f"{place}: each line must be one JSON object, not a {type(cells).__name__}")
        yield Row(cells, place, path.parent)


def _read_array(path: Path) -> Iterator[Row]:
    try:
        items = json.loads(read_text(path), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: give one JSON object a line, or one list of them ({error})") from error
    for number, cells in enumerate(items, start=1):
        if not isinstance(cells, dict):
            raise InputError(f"{path}, item {number}: each item must be a JSON object")
        yield Row(cells, f"{path}, item {number}", path.parent)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    cells = dict(pairs)
    if len(cells) < len(pairs):
        raise ValueError("a key is given twice")
    return cells

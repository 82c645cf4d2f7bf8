"""JSON Lines. Each line is parsed by itself, so an id may be a number in one and text in the next."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mixmin.data.lines import read_lines
from mixmin.data.row import Column, Row
from mixmin.errors import InputError


def read_json_lines(path: Path, columns: Sequence[Column]) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path), start=1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            cells = json.loads(line, object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{place}: each line must be one JSON object ({error})") from error
        if not isinstance(cells, dict):
            raise InputError(f"{place}: each line must be one JSON object, not a {type(cells).__name__}")
        yield Row(cells, place, path.parent)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    cells = dict(pairs)
    if len(cells) < len(pairs):
        raise ValueError("a key is given twice")
    return cells

"""The one way in: from a `path` of the config to rows."""

from __future__ import annotations

import glob
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mixmin.config.data import Data
from mixmin.data.arrow import read_dataset, read_parquet
from mixmin.data.delimited import read_delimited
from mixmin.data.images import IMAGE_SUFFIXES
from mixmin.data.json_lines import read_json_lines
from mixmin.data.lines import format_suffix
from mixmin.data.row import Column, Row
from mixmin.errors import InputError

Reader = Callable[[Path, Sequence[Column]], Iterator[Row]]
"""Reads one file. It is told the columns that will be asked for, which helps it to find the header."""

_TABLE_READERS: dict[str, Reader] = {
    ".parquet": read_parquet,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json_lines,
}


def read_rows(spec: Data, columns: Sequence[Column], cache: Path) -> Iterator[Row]:
    """The rows of `spec.path` that pass `spec.where`, one at a time, in a fixed order."""
    empty = True
    for row in _all_rows(spec, [*columns, *spec.where], cache):
        if row.matches(spec.where):
            empty = False
            yield row
    if empty:
        raise InputError(f"{spec.path} has no rows" + (f" where {spec.where}" if spec.where else ""))


def _all_rows(spec: Data, columns: Sequence[Column], cache: Path) -> Iterator[Row]:
    path = Path(spec.path)
    is_hub_id = not path.is_absolute() and not path.exists() and spec.path.count("/") == 1
    if is_hub_id or (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        yield from read_dataset(spec, cache)
        return
    for file in _files(path):
        if reader := _TABLE_READERS.get(format_suffix(file)):
            yield from reader(file, columns)
        elif file.suffix.lower() in IMAGE_SUFFIXES:
            yield _image_row(file, path if path.is_dir() else file.parent.parent)
        else:
            raise InputError(f"cannot read {file}: give images, or a table in {', '.join(_TABLE_READERS)}")


def _files(path: Path) -> list[Path]:
    """A file, a glob's matches, a folder's tables, or else a folder's images."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        if matches := sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True)))):  # noqa: PTH207
            return matches
        raise InputError(f"{path} does not exist")
    files = list(_walk(path))
    tables = [file for file in files if format_suffix(file) in _TABLE_READERS and file.suffix != ".json"]
    return tables or [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]


def _walk(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if not entry.name.startswith((".", "__MACOSX")):
            yield from _walk(entry) if entry.is_dir() else [entry]


def _image_row(file: Path, root: Path) -> Row:
    """In ROOT/CLASS/.../FOLDER/NAME.png, CLASS is the label, and FOLDER can serve as the unit."""
    folders = file.relative_to(root).parts[:-1]
    label = folders[0] if folders else None
    cells = {"image": str(file.absolute()), "label": label, "labels": label, "folder": file.parent.name}
    return Row(cells, str(file), root)

"""The one way in: from a `path` of the config to rows."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from mixmin.config.data import Data, Private
from mixmin.data.cells import folded
from mixmin.data.files import is_hub_id, named_files, root_of, walk
from mixmin.data.images.decode import IMAGE_SUFFIXES
from mixmin.data.images.dicom import is_dicom
from mixmin.data.images.npz import read_npz
from mixmin.data.lines import format_suffix
from mixmin.data.tables.arrow import read_dataset, read_parquet
from mixmin.data.tables.delimited import read_delimited
from mixmin.data.tables.excel import read_excel
from mixmin.data.tables.json_lines import read_json_lines
from mixmin.data.tables.row import Column, Row, spellings
from mixmin.errors import InputError

log = logging.getLogger("mixmin")

Reader = Callable[[Path, Data, Sequence[Column]], Iterator[Row]]
"""Reads one file. It is told the columns that will be asked for, which helps it to find the header."""

_TABLE_READERS: dict[str, Reader] = {
    ".parquet": read_parquet,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json_lines,
    ".xlsx": read_excel,
    ".xlsm": read_excel,
    ".npz": read_npz,
}
_SAVED_DATASET = ("state.json", "dataset_dict.json")
_ABOUT_A_FOLDER = re.compile(
    r"(readme|licen[cs]e|sha256sums)(\.(md|txt|rst))?|dataset_infos?\.json|.*\.msf", re.IGNORECASE
)


@dataclass(frozen=True)
class Medium:
    """What differs between images and text: the files that are records by themselves."""

    description: str
    is_record: Callable[[Path], bool]
    read: Callable[[Path, Path, Data], Iterable[Row]]
    """Takes a file, and the folder that it was found under."""
    columns: tuple[str, ...]
    """Those that a file's path gives."""
    listed_in_tables: bool = False
    """Whether such files, beside a table, are what the table names."""
    stream: bool = False


def _is_image(file: Path) -> bool:
    """Scanners name their DICOM files by number, or by a UID with dots in it."""
    unnamed = not file.suffix[1:].isalpha() or file.suffix.lower() == ".ima"
    return file.name.lower().endswith(IMAGE_SUFFIXES) or (
        unnamed and file.name != "DICOMDIR" and is_dicom(file)
    )


def _image_rows(file: Path, root: Path, spec: Data) -> list[Row]:
    """In ROOT/CLASS/OWNER/.../NAME.png, CLASS is the label."""
    label, *folders = file.relative_to(root).parts[:-1] or (None,)
    cells = {"image": file.absolute(), "label": label, "labels": label}
    return [Row(cells | folder_cells(file, folders, spec), str(file), root)]


def folder_cells(file: Path, folders: Sequence[str | None], spec: Data) -> dict[str, str | None]:
    """The columns `owner`, which is the first of the file's `folders`, and `folder`, which is the last."""
    if len(folders) > 1 and isinstance(spec, Private) and folded(spec.unit) == "folder":
        raise InputError(
            f"{file}: `unit: folder` could mean {folders[0]!r} or {folders[-1]!r}; set `unit: owner` for the "
            "first, or list the files and their units in a table"
        )
    return {"folder": file.parent.name, "owner": (*folders, None)[0]}


_IMAGES = Medium(
    "images", _is_image, _image_rows, ("image", "label", "labels", "folder", "owner"), listed_in_tables=True
)


def read_rows(spec: Data, columns: Sequence[Column], cache: Path) -> Iterator[Row]:
    """The rows of `spec.path` that pass `spec.where`, one at a time, in a fixed order."""
    return filtered(all_rows(spec, [*columns, *spec.where], cache), spec)


def filtered(rows: Iterable[Row], spec: Data) -> Iterator[Row]:
    empty = True
    for row in rows:
        if row.matches(spec.where):
            empty = False
            yield row
    if empty:
        raise InputError(f"{spec.path} has no rows" + (f" where {spec.where}" if spec.where else ""))


def all_rows(spec: Data, columns: Sequence[Column], cache: Path, medium: Medium = _IMAGES) -> Iterator[Row]:
    """`columns` are those that a table must have, with the input first."""
    path = Path(spec.path)
    if isinstance(spec, Private) and path.is_dir():
        _require_one_layout(path, columns, medium)
    if is_hub_id(spec.path) or any((path / name).is_file() for name in _SAVED_DATASET):
        yield from read_dataset(spec, cache, stream=medium.stream)
        return
    root = root_of(path)
    for file in _folder_files(path, medium) if path.is_dir() else named_files(path):
        if reader := _TABLE_READERS.get(format_suffix(file)):
            yield from reader(file, spec, columns)
        elif medium.is_record(file):
            yield from medium.read(file, root, spec)
        elif format_suffix(file) == ".txt":
            yield from read_delimited(file, spec, columns)
        else:
            tables = ", ".join(_TABLE_READERS)
            raise InputError(f"cannot read {file}: give {medium.description}; a table is one of {tables}")


def _require_one_layout(folder: Path, columns: Sequence[Column], medium: Medium) -> None:
    """Tables are read in place of the files beside them, so one unit's table could hide all other units."""
    if any(set(map(folded, spellings(column))).isdisjoint(medium.columns) for column in columns[1:]):
        return  # The files could not be read without a table.
    files = [file for file in walk(folder) if not _ABOUT_A_FOLDER.fullmatch(file.name)]
    saved = [folder / name for name in _SAVED_DATASET]
    tables = dict.fromkeys(file for file in files if _is_table(file) or file in saved)
    if tables and (record := next((f for f in files if f not in tables and medium.is_record(f)), None)):
        raise InputError(
            f"{folder} holds both tables, such as {next(iter(tables))}, and {medium.description}, such as "
            f"{record}; let `path` name the table, or be a glob that matches only what is to be read"
        )


def _folder_files(folder: Path, medium: Medium) -> Iterator[Path]:
    """A folder's tables, or else the files in it that are records."""
    tables = [file for file in walk(folder) if _is_table(file)]
    yield from tables
    if tables and medium.listed_in_tables:
        return
    others, example = 0, folder
    for file in walk(folder):
        if _is_table(file) or _ABOUT_A_FOLDER.fullmatch(file.name):
            continue
        if not tables and medium.is_record(file):
            yield file
        else:
            others, example = others + 1, file
    if others:
        wanted = "tables" if tables else medium.description
        _warn_once(f"{folder}: left out {others} files that are not {wanted}, such as {example}")


@lru_cache
def _warn_once(warning: str) -> None:
    """A folder is gone through more than once."""
    log.warning("%s", warning)


def _is_table(file: Path) -> bool:
    """A plain .json file in a folder is more often about the data than part of it."""
    return format_suffix(file) in _TABLE_READERS and file.suffix.lower() != ".json"

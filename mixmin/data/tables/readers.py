"""From a `path` of the config to rows: which files are read, and by which reader."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from mixmin.config.data import Data, Private
from mixmin.config.in_memory import InMemory
from mixmin.data.cells import folded
from mixmin.data.files import is_hub_id, named_files, root_of, walk
from mixmin.data.lines import format_suffix
from mixmin.data.tables.arrow import read_dataset, read_parquet
from mixmin.data.tables.delimited import read_delimited
from mixmin.data.tables.excel import read_excel
from mixmin.data.tables.foreign import unknown_format
from mixmin.data.tables.in_memory import rows_in_memory
from mixmin.data.tables.json_lines import read_json_lines
from mixmin.data.tables.row import Column, Row, spellings
from mixmin.data.tables.statistical import KINDS, read_statistical
from mixmin.errors import InputError

log = logging.getLogger("mixmin")

Reader = Callable[[Path, Data, Sequence[Column]], Iterator[Row]]
"""Reads one table. It is told the columns that the table must have, which helps it to find the header."""

TABLE_READERS: dict[str, Reader] = {
    ".parquet": read_parquet,
    **dict.fromkeys((".csv", ".tsv"), read_delimited),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json_lines),
    **dict.fromkeys((".xlsx", ".xlsm"), read_excel),
    **dict.fromkeys(KINDS, read_statistical),
}
_SAVED_DATASET = ("state.json", "dataset_dict.json")
_METADATA = re.compile(r"(?i)(readme|licen[cs]e|sha256sums)(\.(md|txt|rst))?|dataset_infos?\.json|.*\.msf")


@dataclass(frozen=True)
class Formats:
    """The tables that a kind of data comes in, and the files that are records without a table."""

    description: str = "a table"
    is_record: Callable[[Path], bool] = lambda file: False
    read_record: Callable[[Path, Path, Data], Iterable[Row]] = lambda file, root, spec: ()
    record_columns: tuple[str, ...] = ()
    """The columns that a record's path gives."""
    tables: Mapping[str, Reader] = field(default_factory=TABLE_READERS.copy)
    listed_in_tables: bool = False
    """Whether the records beside a table are what its rows name, and so are not left out."""
    stream: bool = False

    def is_table(self, file: Path) -> bool:
        """A plain .json file in a folder is more often about the data than part of it, and a .zip lies
        beside what was unpacked from it. Both are read if `path` names them."""
        return format_suffix(file) in self.tables and file.suffix.lower() not in (".json", ".zip")


def read_rows(spec: Data, columns: Sequence[Column], cache: Path, formats: Formats) -> Iterator[Row]:
    """All rows, in a fixed order. `columns` are those that a table must have, with the input first."""
    if isinstance(spec.path, InMemory):
        yield from rows_in_memory(spec.path)
        return
    path = Path(spec.path)
    saved = [path / name for name in _SAVED_DATASET if (path / name).is_file()]
    if isinstance(spec, Private) and path.is_dir():
        _require_one_layout(path, saved, columns, formats)
    if saved or is_hub_id(spec.path):
        yield from read_dataset(spec, cache, stream=formats.stream)
        return
    root = root_of(path)
    for file in _folder_files(path, formats) if path.is_dir() else named_files(path):
        if reader := formats.tables.get(format_suffix(file)):
            yield from reader(file, spec, columns)
        elif formats.is_record(file):
            yield from formats.read_record(file, root, spec)
        elif format_suffix(file) == ".txt":
            yield from read_delimited(file, spec, columns)
        elif file.suffix.lower() == ".zip":
            raise InputError(f"cannot tell what {file} holds; unpack it, or name it as in labels.csv.zip")
        else:
            raise unknown_format(file, formats.description, formats.tables)


def folder_cells(file: Path, folders: Sequence[str], spec: Data) -> dict[str, str | None]:
    """The columns `owner`, which is the first of the file's `folders`, and `folder`, which is the last."""
    if len(folders) > 1 and isinstance(spec, Private) and folded(spec.unit) == "folder":
        raise InputError(
            f"{file}: `unit: folder` could mean {folders[0]!r} or {folders[-1]!r}; set `unit: owner` for the "
            "first, or list the files and their units in a table"
        )
    return {"folder": file.parent.name, "owner": (*folders, None)[0]}


def _require_one_layout(folder: Path, saved: list[Path], columns: Sequence[Column], formats: Formats) -> None:
    """Tables are read in place of the files beside them, so one unit's table could hide all other units."""
    if any(set(map(folded, spellings(column))).isdisjoint(formats.record_columns) for column in columns[1:]):
        return  # The files could not be read without a table.
    table = next(iter(saved or filter(formats.is_table, walk(folder))), None)
    if table and (record := next(filter(formats.is_record, _other_files(folder, formats)), None)):
        raise InputError(
            f"{folder} holds both tables, such as {table}, and {formats.description}, such as {record}; let "
            "`path` name the table, or be a glob that matches only what is to be read"
        )


def _folder_files(folder: Path, formats: Formats) -> Iterator[Path]:
    """A folder's tables, or else the files in it that are records."""
    tables = list(filter(formats.is_table, walk(folder)))
    yield from tables
    if tables and formats.listed_in_tables:
        return
    others, example = 0, folder
    for file in _other_files(folder, formats):
        if not tables and formats.is_record(file):
            yield file
        else:
            others, example = others + 1, file
    if others:
        wanted = "tables" if tables else formats.description
        warn_once(f"{folder}: left out {others} files that are not {wanted}, such as {example}")


def _other_files(folder: Path, formats: Formats) -> Iterator[Path]:
    return (
        file for file in walk(folder) if not formats.is_table(file) and not _METADATA.fullmatch(file.name)
    )


# A folder is read more than once.
warn_once = lru_cache(log.warning)

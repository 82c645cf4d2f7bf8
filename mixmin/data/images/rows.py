"""The rows of a set of images, each with the image that it stands for."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from mixmin.config.data import Data, Private, Public
from mixmin.data.cells import folded, folded_filter, text
from mixmin.data.images.decode import IMAGE_SUFFIXES
from mixmin.data.images.files import ImageFolder, ImageSource
from mixmin.data.images.npz import read_npz
from mixmin.data.images.presets import preset_rows
from mixmin.data.images.tags import has_tags, is_dicom_file, keyword, read_tags
from mixmin.data.skipped import Skipped, Unreadable
from mixmin.data.tables.readers import TABLE_READERS, Formats, folder_cells, read_rows
from mixmin.data.tables.row import Column, Row
from mixmin.data.units import leaves_unit_out, person_doubts, unit_doubt
from mixmin.data.withdrawn import withdrawn_ids

_IMAGE_COLUMNS = ("image", "img", "file_name", "filename", "file", "path")
_SPLIT = re.compile(r"(seg )?(train(ing)?|test(ing)?|val(id|idation)?|dev|eval)([ -]?(set|data))?")


def _is_image(file: Path) -> bool:
    """Scanners name their DICOM files by number, or by a UID with dots in it."""
    unnamed = (not file.suffix[1:].isalpha() or file.suffix.lower() == ".ima") and file.name != "DICOMDIR"
    return file.name.lower().endswith(IMAGE_SUFFIXES) or (unnamed and is_dicom_file(file))


def _file_rows(file: Path, root: Path, spec: Data) -> list[Row]:
    """In ROOT/CLASS/OWNER/.../NAME.png, CLASS is the label. ROOT may hold a folder for each split first."""
    folders = file.relative_to(root).parts[:-1]
    cells: dict[str, object] = {"image": file.absolute()}
    if len(folders) > 1 and _is_split(folders[0], spec):
        cells["split"], folders = folders[0], folders[1:]
    cells |= dict.fromkeys(("label", "labels"), folders[0] if folders else None)
    return [Row(cells | folder_cells(file, folders[1:], spec), str(file), root)]


def _is_split(folder: str, spec: Data) -> bool:
    """A train can be a class too, if the config says so."""
    if not _SPLIT.fullmatch(folded(folder)):
        return False
    classes = spec.classes if isinstance(spec, Private | Public) else ()
    return folded(folder) not in map(folded, (*classes, *spec.aliases))


IMAGE_FORMATS = Formats(
    "images",
    _is_image,
    _file_rows,
    record_columns=("image", "label", "labels", "folder", "owner"),
    tables=TABLE_READERS | {".npz": read_npz},
    listed_in_tables=True,
)


def _formats(spec: Data) -> Formats:
    folder = Path(spec.path)
    if folder.is_dir() and any(_is_split(inner.name, spec) for inner in folder.glob("*/")):
        return replace(IMAGE_FORMATS, record_columns=(*IMAGE_FORMATS.record_columns, "split"))
    return IMAGE_FORMATS


class ImageRows:
    """An iterable that searches folders only on its first pass."""

    def __init__(self, spec: Data, columns: Sequence[Column], cache: Path, skipped: Skipped) -> None:
        self._spec, self._cache, self._skipped = spec, cache, skipped
        self._input: Column = spec.input or spec.dicom_tag or _IMAGE_COLUMNS
        self._columns = [*columns, *spec.where]
        self._folders: dict[Path, ImageFolder] = {}
        self._withdrawn = withdrawn_ids(spec)
        self.passed_over: set[str] = set()
        """The withdrawn units that were met. Their images are not decoded, and may have been deleted."""

    def __iter__(self) -> Iterator[tuple[Row, ImageSource]]:
        where = folded_filter(self._spec.where)
        for row in self._table():
            # A row that is not wanted need not have its image. A column that it lacks may be a DICOM tag.
            if not row.matches({column: values for column, values in where.items() if row.has(column)}):
                continue
            for source in () if self._is_withdrawn(row) else self._sources(row):
                try:
                    full = self._with_tags(row, source)
                except Unreadable as error:
                    self._skipped.add(f"{described(row, source)}: {error}")
                    continue
                if full.matches(where) and not self._is_withdrawn(full):
                    yield full, source

    def _is_withdrawn(self, row: Row) -> bool:
        column = self._spec.unit
        if (
            self._withdrawn
            and column
            and row.has(column)
            and (unit := row.read(column, text)) in self._withdrawn
        ):
            self.passed_over.add(unit)
            return True
        return False

    def _table(self) -> Iterator[Row]:
        def read(path: Path | str, columns: Sequence[Column]) -> Iterator[Row]:
            spec = self._spec.model_copy(update={"path": str(path) if isinstance(path, Path) else path})
            return read_rows(spec, columns, self._cache, _formats(spec))

        required = [column for column in self._columns if not _may_come_from_the_image(column)]
        return preset_rows(self._spec, read) or read(self._spec.path, [self._input, *required])

    def _sources(self, row: Row) -> list[ImageSource]:
        if isinstance(file := row.cells.get("image"), Path):
            return [file]
        root = self._spec.image_root or row.folder
        if root not in self._folders:
            self._folders[root] = ImageFolder(root, self._spec, self._skipped)
        try:
            return row.read(self._input, self._folders[root].find)
        except Unreadable as error:
            self._skipped.add(str(error))
            return []

    def _with_tags(self, row: Row, source: ImageSource) -> Row:
        """A column that the table lacks is looked for among a DICOM file's tags."""
        lacking = [name for name in self._columns if isinstance(name, str) and not row.has(name)]
        if "file" in lacking:
            lacking.remove("file")
            row = row.with_defaults({"file": row.location if isinstance(source, bytes) else str(source)})
        if not lacking or not has_tags(source):
            return row
        keywords = {name: found for name in lacking if (found := keyword(name))}
        tags = read_tags(source, list(keywords.values()))
        return row.with_defaults({name: tags[found] for name, found in keywords.items()})


def unit_doubts(spec: Data, row: Row, source: ImageSource) -> tuple[str, ...]:
    if found := person_doubts(spec, row):
        return found
    if leaves_unit_out(spec) and _is_dicom(source):
        return (unit_doubt(spec, "DICOM files say whose they are", "PatientID"),)
    return ()


def _is_dicom(source: ImageSource) -> bool:
    """A file that cannot be opened is reported when it is decoded."""
    return (isinstance(source, bytes) or os.access(source, os.R_OK)) and has_tags(source)


def split_doubts(spec: Data, row: Row) -> tuple[str, ...]:
    """Taken for a label, a folder of unsorted test images makes them all negative."""
    folder = row.cells.get("label") if isinstance(row.cells.get("image"), Path) else None
    if not (isinstance(folder, str) and _is_split(folder, spec)):
        return ()
    return (
        f"{row.folder}: the folder {folder!r} is read as a label; if it is a split, move it or give it a "
        f"folder for each class, and if it is a label, add `aliases: {{{folder!r}: {folder!r}}}`",
    )


def _may_come_from_the_image(column: Column) -> bool:
    return isinstance(column, str) and (column == "file" or bool(find_spec("pydicom") and keyword(column)))


def described(row: Row, source: ImageSource) -> str:
    return (
        row.location
        if isinstance(source, bytes) or str(source) == row.location
        else f"{row.location}, {source}"
    )

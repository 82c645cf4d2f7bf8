"""The rows of a set of images, each with the image that it stands for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from mixmin.config.data import Data
from mixmin.data.images.dicom import is_dicom, keyword, read_tags, required_keyword
from mixmin.data.images.files import ImageFolder, Source
from mixmin.data.images.presets import preset_rows
from mixmin.data.skipped import Skipped, Unreadable
from mixmin.data.tables.readers import all_rows
from mixmin.data.tables.row import Column, Row

_IMAGE_COLUMNS = ("image", "img", "file_name", "filename", "file", "path")
_keyword = cache(keyword)


class ImageRows:
    """Can be gone through more than once, and searches folders only the first time."""

    def __init__(self, spec: Data, columns: Sequence[Column], cache: Path, skipped: Skipped) -> None:
        self._spec, self._cache, self._skipped = spec, cache, skipped
        self._tag = required_keyword(spec.dicom_tag) if spec.dicom_tag else None
        self._input: Column = image_column(spec)
        self._columns = [*columns, *spec.where]
        self._folders: dict[Path, ImageFolder] = {}

    def __iter__(self) -> Iterator[tuple[Row, Source]]:
        where = self._spec.where
        for row in self._table():
            # A row that is not wanted need not have its image. A column that it lacks may be a DICOM tag.
            if not row.matches({column: values for column, values in where.items() if row.has(column)}):
                continue
            for source in self._sources(row):
                try:
                    full = self._with_tags(row, source)
                except Unreadable as error:
                    self._skipped.add(f"{described(row, source)}: {error}")
                    continue
                if full.matches(where):
                    yield full, source

    def _table(self) -> Iterator[Row]:
        spec = self._spec

        def read(path: Path, columns: Sequence[Column]) -> Iterator[Row]:
            return all_rows(spec.model_copy(update={"path": str(path)}), columns, self._cache)

        required = [column for column in self._columns if not _may_come_from_the_image(column)]
        return preset_rows(spec, read) or all_rows(spec, [self._input, *required], self._cache)

    def _sources(self, row: Row) -> list[Source]:
        if isinstance(file := row.cells.get("image"), Path):
            return [file]
        root = self._spec.image_root or row.folder
        if root not in self._folders:
            self._folders[root] = ImageFolder(
                root, self._skipped, self._tag, chosen=bool(self._spec.image_root)
            )
        try:
            return row.read(self._input, self._folders[root].find)
        except Unreadable as error:
            self._skipped.add(str(error))
            return []

    def _with_tags(self, row: Row, source: Source) -> Row:
        """A column that the table lacks is looked for among a DICOM file's tags."""
        lacking = [name for name in self._columns if isinstance(name, str) and not row.has(name)]
        if "file" in lacking:
            lacking.remove("file")
            row = row.with_defaults({"file": row.place if isinstance(source, bytes) else str(source)})
        if not lacking or not (
            is_dicom(source) or (isinstance(source, Path) and source.suffix.lower() == ".dcm")
        ):
            return row
        words = {name: word for name in lacking if (word := _keyword(name))}
        tags = read_tags(source, list(words.values()))
        return row.with_defaults({name: tags[word] for name, word in words.items()})


def _may_come_from_the_image(column: Column) -> bool:
    return isinstance(column, str) and (column == "file" or bool(find_spec("pydicom") and _keyword(column)))


def image_column(spec: Data) -> Column:
    return spec.input or spec.dicom_tag or _IMAGE_COLUMNS


def described(row: Row, source: Source) -> str:
    return row.place if isinstance(source, bytes) or str(source) == row.place else f"{row.place}, {source}"

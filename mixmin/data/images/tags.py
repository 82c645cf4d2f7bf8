"""A DICOM file's tags as columns."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from mixmin.data import cells
from mixmin.data.images.preprocessing.dicom import MAGIC_BYTES, is_dicom, read_dataset
from mixmin.data.images.preprocessing.pixels import package
from mixmin.data.skipped import unreadable
from mixmin.errors import InputError, suggest


def is_dicom_file(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return is_dicom(file.read(MAGIC_BYTES))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def has_tags(source: bytes | Path) -> bool:
    """A .dcm file counts even if it is damaged, so that the damage is reported."""
    if isinstance(source, bytes):
        return is_dicom(source)
    return is_dicom_file(source) or source.suffix.lower() == ".dcm"


@cache
def _keywords() -> dict[str, str]:
    with unreadable("DICOM"):
        return {word.lower(): word for word in package("pydicom.datadict", "DICOM").keyword_dict if word}


def keyword(name: str) -> str | None:
    """`PatientID` for `patient id` too, or None if no tag has this name."""
    return _keywords().get(cells.folded(name).replace(" ", ""))


def required_keyword(name: str) -> str:
    if found := keyword(name):
        return found
    raise InputError(f"dicom_tag: DICOM has no tag {name!r}; {suggest(name, _keywords().values())}")


def read_tags(source: bytes | Path, keywords: Sequence[str]) -> dict[str, str]:
    """A tag that the file lacks is empty."""
    with unreadable("the DICOM header"):
        if not (is_dicom(source) if isinstance(source, bytes) else is_dicom_file(source)):
            raise ValueError("the file does not start as DICOM does")
        header = read_dataset(source, only=keywords)
        return {
            word: (cells.age if word == "PatientAge" else cells.text)(header.get(word)) for word in keywords
        }

"""DICOM files: the picture that a viewer would show, and tags as columns."""

from __future__ import annotations

import io
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixmin.data import cells
from mixmin.data.images.pixels import Pixels, eight_bits, require_size, stretched
from mixmin.data.skipped import Unreadable
from mixmin.errors import InputError, suggest

_PREAMBLE = 128


def medical_package(name: str, needed_for: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(f"reading {needed_for} needs {name}; install mixmin's extra `medical`") from error


def is_dicom(source: bytes | Path) -> bool:
    if isinstance(source, Path):
        try:
            with source.open("rb") as file:
                source = file.read(_PREAMBLE + 4)
        except OSError as error:
            raise InputError(f"cannot read {source!s}: {error.strerror}") from error
    return source[_PREAMBLE : _PREAMBLE + 4] == b"DICM"


def has_tags(source: bytes | Path) -> bool:
    """A .dcm file counts even if it is damaged, so that the damage is reported."""
    return is_dicom(source) or (isinstance(source, Path) and source.suffix.lower() == ".dcm")


@cache
def keyword(name: str) -> str | None:
    """`PatientID` for `patient id` too, or None if no tag has this name."""
    known = medical_package("pydicom.datadict", "DICOM").keyword_dict
    plain = cells.folded(name).replace(" ", "")
    return next((word for word in known if word.lower() == plain), None)


def required_keyword(name: str) -> str:
    if found := keyword(name):
        return found
    known = medical_package("pydicom.datadict", "DICOM").keyword_dict
    raise InputError(f"dicom_tag: DICOM has no tag {name!r}; {suggest(name, known)}")


def read_tags(source: bytes | Path, keywords: Sequence[str]) -> dict[str, str]:
    """A tag that the file lacks is empty."""
    pydicom = medical_package("pydicom", "DICOM")
    file = source if isinstance(source, Path) else io.BytesIO(source)
    try:
        header = pydicom.dcmread(file, stop_before_pixels=True, specific_tags=list(keywords))
        return {
            word: (cells.age if word == "PatientAge" else cells.text)(header.get(word)) for word in keywords
        }
    except Exception as error:  # On damaged bytes, pydicom raises errors of every kind.
        raise Unreadable(f"the DICOM header cannot be read ({error})") from error


def dicom_pixels(data: bytes) -> Pixels:
    pydicom = medical_package("pydicom", "DICOM")
    dataset = pydicom.dcmread(io.BytesIO(data))
    if "Rows" not in dataset:
        raise ValueError("this DICOM file holds no image")
    frames = int(dataset.get("NumberOfFrames") or 1)
    require_size((dataset.Rows, dataset.Columns, *([frames] if frames > 1 else [])))
    syntax = dataset.file_meta.TransferSyntaxUID
    if not pydicom.pixels.get_decoder(syntax).is_available:
        raise InputError(f"reading DICOM in {syntax.name} needs a decoder; `pip install python-gdcm` has one")
    values = dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return eight_bits(pydicom.pixels.apply_color_lut(values, dataset))
    if dataset.SamplesPerPixel > 1:
        return eight_bits(values)
    grey = _grey(values, dataset, pydicom.pixels)
    return ~grey if dataset.PhotometricInterpretation == "MONOCHROME1" else grey


def _grey(stored: NDArray[Any], dataset: Any, pixels: Any) -> Pixels:
    """The rescale, then the file's first window or look-up table (DICOM PS3.3, C.11)."""
    values = pixels.apply_modality_lut(stored, dataset)
    if dataset.get("VOILUTSequence"):
        depth = dataset.VOILUTSequence[0].LUTDescriptor[2]
        return stretched(pixels.apply_voi(np.rint(values).astype(np.int32), dataset), 0, 2**depth - 1)
    centre, width = (_first(dataset.get(tag)) for tag in ("WindowCenter", "WindowWidth"))
    if centre is not None and width is not None and width > 1e-6:
        # pydicom's own windowing maps onto a range that depends on the rescale, and would have to be undone.
        function = dataset.get("VOILUTFunction")
        if function == "SIGMOID":
            return stretched(np.tanh(2 * (values - centre) / width), -1, 1)
        exact = function == "LINEAR_EXACT" or width <= 1
        return stretched(values, centre - width / 2, centre + width / 2 - (0 if exact else 1))
    if np.array_equal(values, stored) and stored.dtype.kind == "u" and dataset.BitsStored < 16:
        return stretched(stored, 0, 2**dataset.BitsStored - 1)
    return eight_bits(values)


def _first(value: Any) -> float | None:
    if value is None or value == "":
        return None
    return float(value if isinstance(value, int | float | str) else value[0])

"""MedMNIST's .npz files, with the columns `image`, `labels` and `split`. Images are read one at a time."""

from __future__ import annotations

import io
import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from mixmin.config.data import Data
from mixmin.config.presets import preset_classes
from mixmin.data.images.preprocessing.arrays import npy_header
from mixmin.data.images.preprocessing.pixels import require_size
from mixmin.data.tables.row import Column, Row
from mixmin.errors import InputError

_SPLITS = ("train", "val", "test")


def read_npz(path: Path, spec: Data, columns: Sequence[Column]) -> Iterator[Row]:
    names = preset_classes("medmnist", str(path))
    try:
        with zipfile.ZipFile(path) as archive:
            splits = [split for split in _SPLITS if f"{split}_images.npy" in archive.namelist()]
            if not splits:
                raise ValueError("it has no train_images, val_images or test_images")
            for split in splits:
                with (
                    archive.open(f"{split}_images.npy") as images,
                    archive.open(f"{split}_labels.npy") as labels,
                ):
                    for index, (image, label) in enumerate(zip(_items(images), _items(labels), strict=True)):
                        cells = {"image": _as_file(image), "labels": _named(label, names), "split": split}
                        yield Row(cells, f"{path}, {split}_images[{index}]", path.parent)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path} as MedMNIST's arrays of images and labels: {error}") from error


def _items(stream: IO[bytes]) -> Iterator[NDArray[Any]]:
    shape, fortran_order, dtype = npy_header(stream)
    if not shape:
        raise ValueError("an array is a single number")

    def read(shape: tuple[int, ...]) -> NDArray[Any]:
        require_size(shape)
        values = np.frombuffer(stream.read(math.prod(shape) * dtype.itemsize), dtype)
        return values.reshape(shape, order="F" if fortran_order else "C")

    yield from read(shape) if fortran_order else (read(shape[1:]) for _ in range(shape[0]))


def _as_file(image: NDArray[Any]) -> bytes:
    file = io.BytesIO()
    np.save(file, np.ascontiguousarray(image))
    return file.getvalue()


def _named(label: NDArray[Any], names: tuple[str, ...]) -> list[Any]:
    """One number is a class, and several are a 0 or 1 for each class."""
    if label.size > 1 and not np.isin(label, (0, 1)).all():
        raise ValueError(f"the labels {label.tolist()} are not all 0 or 1")
    numbers = [label.item()] if label.size == 1 else np.flatnonzero(label).tolist()
    if names and (strays := [number for number in numbers if number not in range(len(names))]):
        raise ValueError(f"the label {strays[0]} is not among the {len(names)} that a file of this name has")
    return [names[int(number)] for number in numbers] if names else numbers

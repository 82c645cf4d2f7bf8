"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) with unions of its classes as sources and targets."""

from __future__ import annotations

import argparse
import gzip
import io
import itertools
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mixmin.errors import InputError

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
"""Where Debian's dataset-fashion-mnist installs the four IDX files."""

Classes = tuple[int, ...]
CLASS_NAMES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")


def add_fashion_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fashion", type=Path, default=DEBIAN_FOLDER, help="the folder with Fashion-MNIST's four IDX files"
    )


def read_fashion(
    split: Literal["train", "t10k"], folder: Path = DEBIAN_FOLDER
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """[images, 28, 28] pixels, and each image's class. "train" has 60,000 images and "t10k" 10,000."""
    pixels = _read_idx(folder / f"{split}-images-idx3-ubyte.gz", header_bytes=16).reshape(-1, 28, 28)
    return pixels, _read_idx(folder / f"{split}-labels-idx1-ubyte.gz", header_bytes=8)


def as_file(pixels: NDArray[np.uint8]) -> bytes:
    file = io.BytesIO()
    np.save(file, pixels)
    return file.getvalue()


def choose_sources(count: int, exclude: tuple[Classes, ...], seed: int) -> list[Classes]:
    """The ten classes, then random unions of two to five, none in `exclude`. Longer lists add to it."""
    unions = [union for size in range(2, 6) for union in itertools.combinations(range(10), size)]
    shuffled = [unions[index] for index in np.random.default_rng(seed).permutation(len(unions))]
    singles = [(single,) for single in range(10)]
    return [source for source in singles + shuffled if source not in exclude][:count]


def _read_idx(path: Path, header_bytes: int) -> NDArray[np.uint8]:
    if not path.is_file():
        raise InputError(
            f"there is no {path}; install Debian's dataset-fashion-mnist, or name another folder"
        )
    return np.frombuffer(gzip.decompress(path.read_bytes()), dtype=np.uint8, offset=header_bytes)

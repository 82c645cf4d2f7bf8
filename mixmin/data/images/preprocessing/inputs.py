"""What the users of a released model call. It reads the model's description from beside this file."""

from __future__ import annotations

import io
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from . import read_pixels

if TYPE_CHECKING:
    from torch import Tensor

_DESCRIPTION = Path(__file__).absolute().with_name("mixmin.json")

ImageLike = str | os.PathLike[str] | bytes | Image.Image


def preprocess(image: ImageLike) -> NDArray[np.float32]:
    """[channels, height, width], or with a depth for a volume, from a file, its bytes or a Pillow image."""
    model = json.loads(_DESCRIPTION.read_bytes())
    pixels = read_pixels(_file_bytes(image), tuple(model["shape"]))
    mean, std = (255 * np.array(model[name], dtype=np.float32) for name in ("mean", "std"))
    return np.ascontiguousarray(((pixels.T - mean) / std).T)


def transform(image: ImageLike) -> Tensor:
    """The same as a tensor."""
    import torch

    return torch.from_numpy(preprocess(image))


def _file_bytes(image: ImageLike) -> bytes:
    if not isinstance(image, Image.Image):
        return image if isinstance(image, bytes) else Path(image).read_bytes()
    # Pillow has not decoded it yet, and would cut deep colours to 8 bits.
    if getattr(image, "tile", None) and (name := getattr(image, "filename", None)):
        return Path(name).read_bytes()
    file = io.BytesIO()
    ImageOps.exif_transpose(image).save(file, "TIFF", compression="raw")
    return file.getvalue()

"""What the users of a released model call. It is shipped as preprocessing.py, beside the model's description
and `formats/`, which is the very code by which training read its files.
"""

from __future__ import annotations

import importlib.util
import io
import json
import os
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

if TYPE_CHECKING:
    from torch import Tensor

_DESCRIPTION = Path(__file__).absolute().with_name("mixmin.json")

ImageLike = str | os.PathLike[str] | bytes | Image.Image


def preprocess(image: ImageLike) -> NDArray[np.float32]:
    """[channels, height, width], or with a depth for a volume, from a file, its bytes or a Pillow image."""
    model = json.loads(_DESCRIPTION.read_bytes())
    pixels = _formats().read_pixels(_file_bytes(image), tuple(model["shape"]))
    mean, std = (255 * np.array(model[name], dtype=np.float32) for name in ("mean", "std"))
    return np.ascontiguousarray(((pixels.T - mean) / std).T)


def transform(image: ImageLike) -> Tensor:
    """The same as a tensor."""
    import torch

    return torch.from_numpy(preprocess(image))


@cache
def _formats() -> ModuleType:
    """Under a name of its own, and without bytecode, which would leave the user's paths in a release."""
    name = f"mixmin_formats_{abs(hash(_DESCRIPTION))}"
    spec = importlib.util.spec_from_file_location(name, _DESCRIPTION.with_name("formats") / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = package = importlib.util.module_from_spec(spec)
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        spec.loader.exec_module(package)
    finally:
        sys.dont_write_bytecode = before
    return package


def _file_bytes(image: ImageLike) -> bytes:
    if not isinstance(image, Image.Image):
        return image if isinstance(image, bytes) else Path(image).read_bytes()
    # Pillow has not decoded it yet, and would cut deep colours to 8 bits.
    if getattr(image, "tile", None) and (name := getattr(image, "filename", None)):
        return Path(name).read_bytes()
    file = io.BytesIO()
    ImageOps.exif_transpose(image).save(file, "TIFF", compression="raw")
    return file.getvalue()

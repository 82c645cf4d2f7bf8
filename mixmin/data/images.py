"""From an image cell to pixels of one shape."""

from __future__ import annotations

import base64
import binascii
import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from scipy.ndimage import zoom

from mixmin.errors import InputError

IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".npy"}
)
MAX_PIXELS = 150_000_000

Pixels = NDArray[np.uint8]
Shape = tuple[int, ...]
"""(channels, height, width), or (channels, depth, height, width) for a volume."""

_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_NPY_MAGIC = b"\x93NUMPY"
# How PNG, JPEG, GIF, WebP and .npy files begin in base64.
_BASE64_STARTS = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR", "k05VTVBZ")
_BIT_DEPTHS = (8, 10, 12, 14, 16)


def locate(cell: Any, folder: Path) -> bytes | Path:
    """The bytes that a cell holds, or the file that it names."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes) and cell:
        return cell
    if not isinstance(cell, str) or not cell.strip():
        raise InputError(f"expected an image or its file name, not {cell!r:.60}")
    if cell.startswith(("data:", *_BASE64_STARTS)):
        try:
            return base64.b64decode(cell.rpartition(",")[2])
        except binascii.Error as error:
            raise InputError(f"the embedded image is not valid base64 ({error})") from error
    file = folder / cell.strip().replace("\\", "/")
    try:
        if file.is_file():
            return file
    except OSError as error:
        raise InputError(f"{cell!r:.60} is no file name ({error.strerror})") from error
    raise InputError(f"the image {file} does not exist")


def decode(data: bytes, shape: Shape) -> Pixels:
    """The whole picture, squashed to `shape`. Each image is scaled by itself, never by a data set's range."""
    try:
        if len(shape) == 4:
            return _volume(data, shape)
        image = _upright(data)
        image = image.convert("L" if shape[0] == 1 else "RGB").resize(
            (shape[2], shape[1]), Image.Resampling.BICUBIC
        )
    except UnidentifiedImageError as error:
        raise InputError(f"the image is none of {', '.join(_PILLOW_FORMATS)} or .npy") from error
    except (OSError, ValueError, TypeError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"the image cannot be read ({error})") from error
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _upright(data: bytes) -> Image.Image:
    if data.startswith(_NPY_MAGIC):
        return Image.fromarray(_eight_bits(np.load(io.BytesIO(data), allow_pickle=False)))
    image: Image.Image = Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
    image = ImageOps.exif_transpose(image)
    # Pillow's own conversion would clip everything above 255 to white.
    return Image.fromarray(_eight_bits(np.asarray(image))) if image.mode[0] in "IF" else image


def _volume(data: bytes, shape: Shape) -> Pixels:
    if not data.startswith(_NPY_MAGIC):
        raise ValueError("a 3D model takes volumes as .npy files")
    voxels = _eight_bits(np.load(io.BytesIO(data), allow_pickle=False))
    if voxels.ndim != 3:
        raise ValueError(f"a volume has 3 axes, and this has the shape {voxels.shape}")
    resized = zoom(voxels, np.divide(shape[1:], voxels.shape), order=1, mode="nearest", grid_mode=True)
    return np.broadcast_to(resized, shape)


def _eight_bits(values: NDArray[Any]) -> Pixels:
    """Whole numbers fill the least usual bit depth that holds them; other values fill their own range."""
    if values.dtype == np.uint8:
        return values
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinity")
    low, high = float(values.min()), float(values.max())
    if values.dtype.kind in "iu" and low >= 0 and high < 2**16:
        low, high = 0, next(2**bits - 1 for bits in _BIT_DEPTHS if high < 2**bits)
    elif low >= 0 and high <= 1:
        low, high = 0, 1
    scaled = (values.astype(np.float32) - low) * (255 / (high - low or 1))
    return np.asarray(np.rint(scaled), dtype=np.uint8)

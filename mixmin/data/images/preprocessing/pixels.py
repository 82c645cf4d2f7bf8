"""What all formats share. Each reader gives 8 bits, with a last axis of one grey or three RGB values."""

from __future__ import annotations

import math
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

MAX_PIXELS = 150_000_000
MAX_VOXELS = 600_000_000

Pixels = NDArray[np.uint8]
Values = NDArray[np.number]
Shape = tuple[int, ...]
"""(channels, height, width), or (channels, depth, height, width) for a volume."""

_BIT_DEPTHS = (8, 10, 12, 14, 16)
_MEDICAL = ("pydicom", "nibabel")


def package(name: str, needed_for: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        top = name.partition(".")[0]
        advice = "install it, or mixmin's extra `medical`" if top in _MEDICAL else "install it"
        raise ImportError(f"reading {needed_for} needs {top}; {advice}") from error


def require_size(shape: tuple[int, ...]) -> None:
    """Called with what a header claims, before any memory is taken for it."""
    limit, name = (MAX_PIXELS, "pixels") if len(shape) <= 2 else (MAX_VOXELS, "values")
    if math.prod(shape) > limit:
        raise ValueError(f"it has more than {limit:,} {name}")


def eight_bits(values: Values) -> Pixels:
    """Whole numbers fill the least usual bit depth that holds them; other values fill their own range."""
    if values.dtype == np.uint8:
        return np.asarray(values, dtype=np.uint8)
    if values.dtype.kind not in "biuf":
        raise ValueError(f"it holds {values.dtype} values and not real numbers")
    if not (finite := np.isfinite(values)).all():
        if not finite.any():
            raise ValueError("it holds only NaN or infinity")
        # Imaging tools write NaN outside a mask, and viewers show it as black.
        black, white = min(0.0, float(values[finite].min())), float(values[finite].max())
        values = np.nan_to_num(values, nan=black, neginf=black, posinf=white)
    low, high = float(values.min()), float(values.max())
    if low >= 0 and high <= 1 and values.dtype.kind in "bf":
        low, high = 0, 1
    elif low >= 0 and high < 2**16 and (values.dtype.kind in "iu" or (values == np.rint(values)).all()):
        low, high = 0, next(2**bits - 1 for bits in _BIT_DEPTHS if high < 2**bits)
    return stretched(values, low, high)


def of_depth(values: Values, bits: int) -> Pixels:
    """A depth such as 12 says where white is. One of whole bytes may be only the container's."""
    return stretched(values, 0, 2**bits - 1) if bits % 8 and values.dtype.kind == "u" else eight_bits(values)


def outside_as_nan(values: Values, is_outside: NDArray[np.bool_]) -> Values:
    """A value that stands for no data would set the range."""
    return (
        np.where(is_outside, np.float32("nan"), values)
        if is_outside.any() and not is_outside.all()
        else values
    )


def turned(pixels: Pixels, orientation: object) -> Pixels:
    """As the tag of EXIF and TIFF says."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def stretched(values: Values, black: float, white: float) -> Pixels:
    scaled = (values.astype(np.float32) - black) * (255 / (white - black or 1))
    return np.asarray(np.rint(scaled.clip(0, 255, out=scaled), out=scaled), dtype=np.uint8)


def squeezed(pixels: Pixels, num_axes: int) -> Pixels:
    """Without the axes of length 1, if it has more than `num_axes` before its channels."""
    *size, channels = pixels.shape
    return pixels.reshape(*(n for n in size if n > 1), channels) if len(size) > num_axes else pixels


def as_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def as_array(image: Image.Image) -> NDArray[Any]:
    """With a last axis of channels, for grey too."""
    return np.atleast_3d(np.asarray(image))

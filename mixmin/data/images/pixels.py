"""What all image formats share: a limit on size, and one way from any depth to 8 bits."""

from __future__ import annotations

import math
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

MAX_PIXELS = 150_000_000
MAX_VOXELS = 600_000_000

Pixels = NDArray[np.uint8]
Shape = tuple[int, ...]
"""(channels, height, width), or (channels, depth, height, width) for a volume."""

_BIT_DEPTHS = (8, 10, 12, 14, 16)


def require_size(shape: tuple[int, ...]) -> None:
    """Called with what a header claims, before any memory is taken for it."""
    limit, name = (MAX_PIXELS, "pixels") if len(shape) <= 2 else (MAX_VOXELS, "values")
    if math.prod(shape) > limit:
        raise ValueError(f"it has more than {limit:,} {name}")


def npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the type."""
    if npy.read_magic(stream) == (1, 0):
        shape, fortran_order, dtype = npy.read_array_header_1_0(stream)
    else:
        shape, fortran_order, dtype = npy.read_array_header_2_0(stream)
    if dtype.kind not in "biuf":
        raise ValueError(f"it holds {dtype} values and not numbers; a pickle is never loaded")
    return shape, fortran_order, dtype


def eight_bits(values: NDArray[Any]) -> Pixels:
    """Whole numbers fill the least usual bit depth that holds them; other values fill their own range."""
    if values.dtype == np.uint8:
        return values
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinity")
    low, high = float(values.min()), float(values.max())
    if low >= 0 and high <= 1 and values.dtype.kind in "bf":
        low, high = 0, 1
    elif low >= 0 and high < 2**16 and (values.dtype.kind in "iu" or (values == np.rint(values)).all()):
        low, high = 0, next(2**bits - 1 for bits in _BIT_DEPTHS if high < 2**bits)
    return stretched(values, low, high)


def stretched(values: NDArray[Any], black: float, white: float) -> Pixels:
    scaled = (values.astype(np.float32) - black) * (255 / (white - black or 1))
    return np.asarray(np.rint(scaled.clip(0, 255, out=scaled), out=scaled), dtype=np.uint8)

"""NumPy's .npy files and NIfTI."""

from __future__ import annotations

import gzip
import io
from typing import IO

import numpy as np
from numpy.lib import format as npy
from numpy.lib.recfunctions import structured_to_unstructured

from .pixels import Pixels, eight_bits, package, require_size

_CHANNELS = (3, 4)


def is_npy(data: bytes) -> bool:
    return data.startswith(npy.MAGIC_PREFIX)


def npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    """The shape, whether the order is Fortran's, and the type."""
    if npy.read_magic(stream) == (1, 0):
        shape, fortran_order, dtype = npy.read_array_header_1_0(stream)
    else:
        shape, fortran_order, dtype = npy.read_array_header_2_0(stream)
    if dtype.kind not in "biuf":
        raise ValueError(f"it holds {dtype} values and not numbers; a pickle is never loaded")
    return shape, fortran_order, dtype


def npy_pixels(data: bytes, *, is_volume: bool) -> Pixels:
    """An array does not name its axes. A picture's colours are a third axis of 3 or 4, last or else first."""
    require_size(npy_header(io.BytesIO(data))[0])
    values = np.load(io.BytesIO(data), allow_pickle=False)
    if not is_volume and (flat := values.squeeze()).ndim == 3:
        for axis in (-1, 0):
            if flat.shape[axis] in _CHANNELS:
                return eight_bits(np.moveaxis(flat, axis, -1)[..., :3])
    return eight_bits(values[..., None])


def is_nifti(data: bytes) -> bool:
    return _nifti_class(data) is not None


def nifti_pixels(data: bytes) -> Pixels:
    """Axial slices first, with the axes in one order however the scanner stored them."""
    nibabel = package("nibabel", "NIfTI")
    image = getattr(nibabel, str(_nifti_class(data))).from_stream(_unpacked(data))
    require_size(image.shape)
    turn = nibabel.io_orientation(image.affine)
    values = nibabel.apply_orientation(np.atleast_3d(image.dataobj), turn).T
    if values.dtype.names:
        return eight_bits(structured_to_unstructured(values)[..., :3])
    # The fifth axis holds each voxel's vector, and ITK writes colours there.
    is_colour = values.ndim == 5 and len(values) in _CHANNELS
    return eight_bits(np.moveaxis(values[:3], 0, -1) if is_colour else values[..., None])


def _nifti_class(data: bytes) -> str | None:
    header = _unpacked(data).read(348)
    return "Nifti1Image" if header[344:] == b"n+1\0" else "Nifti2Image" if header[4:8] == b"n+2\0" else None


def _unpacked(data: bytes) -> io.BufferedIOBase:
    return gzip.GzipFile(fileobj=io.BytesIO(data)) if data.startswith(b"\x1f\x8b") else io.BytesIO(data)

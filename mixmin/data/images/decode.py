"""From the bytes of an image or a volume to pixels of one shape."""

from __future__ import annotations

import gzip
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from mixmin.data.images.dicom import dicom_pixels, is_dicom, medical_package
from mixmin.data.images.pixels import Pixels, Shape, eight_bits, npy_header, require_size
from mixmin.data.skipped import Unreadable
from mixmin.errors import InputError

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jp2", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"),
    *(".dcm", ".dicom", ".npy", ".nii", ".nii.gz"),
)

_PILLOW_FORMATS = ("PNG", "JPEG", "JPEG2000", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_NPY_MAGIC = b"\x93NUMPY"
_GZIP_MAGIC = b"\x1f\x8b"
_CHANNELS = (1, 3, 4)


def decode(data: bytes, shape: Shape) -> Pixels:
    """The whole picture, squashed to `shape`. Each image is scaled by itself, never by a data set's range."""
    try:
        return _volume(data, shape) if len(shape) == 4 else _picture(data, shape)
    except (InputError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise Unreadable(
            f"the image is none of {', '.join(_PILLOW_FORMATS)}, DICOM, NIfTI or .npy"
        ) from error
    except Exception as error:  # On damaged bytes, the decoders raise errors of every kind.
        raise Unreadable(f"the image cannot be read ({' '.join(str(error).split())})") from error


def _picture(data: bytes, shape: Shape) -> Pixels:
    values = _array(data)
    image = _upright(data) if values is None else Image.fromarray(_flat(values, data.startswith(_NPY_MAGIC)))
    if "transparency" in image.info:
        image = image.convert("RGBA")
    image = image.convert("L" if shape[0] == 1 else "RGB").resize(
        (shape[2], shape[1]), Image.Resampling.BICUBIC
    )
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _upright(data: bytes) -> Image.Image:
    image: Image.Image = Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS)
    require_size(image.size)
    # A camera's JPEG carries its preview as a second frame.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        raise ValueError("it has several frames; save the one that is meant")
    ImageOps.exif_transpose(image, in_place=True)
    # Pillow's own conversion would clip everything above 255 to white.
    return Image.fromarray(eight_bits(np.asarray(image))) if image.mode[0] in "IF" else image


def _flat(values: Pixels, channels_may_lead: bool) -> Pixels:
    values = values.squeeze() if values.ndim > 2 else values
    channels_last = values.ndim != 3 or values.shape[2] in _CHANNELS
    if channels_may_lead and not channels_last and values.shape[0] in _CHANNELS:
        values = values.transpose(1, 2, 0)
    if values.ndim != 2 and not (values.ndim == 3 and values.shape[2] in _CHANNELS):
        raise ValueError(f"it has the shape {values.shape}; a volume needs a 3D model")
    return values


def _volume(data: bytes, shape: Shape) -> Pixels:
    from scipy.ndimage import zoom

    voxels = _array(data)
    if voxels is None:
        raise ValueError("a 3D model takes volumes: NIfTI, .npy, or DICOM with several frames")
    voxels = voxels.squeeze() if voxels.ndim > 3 else voxels
    if voxels.ndim != 3:
        raise ValueError(f"a volume has 3 axes, and this has the shape {voxels.shape}")
    resized = zoom(voxels, np.divide(shape[1:], voxels.shape), order=1, mode="nearest", grid_mode=True)
    return np.broadcast_to(resized, shape)


def _array(data: bytes) -> Pixels | None:
    """The values of a format that Pillow does not read."""
    if is_dicom(data):
        return dicom_pixels(data)
    if data.startswith(_NPY_MAGIC):
        require_size(npy_header(io.BytesIO(data))[0])
        return eight_bits(np.load(io.BytesIO(data), allow_pickle=False))
    stream = gzip.GzipFile(fileobj=io.BytesIO(data)) if data.startswith(_GZIP_MAGIC) else io.BytesIO(data)
    start = stream.read(348)
    if start[344:] == b"n+1\0" or start[4:8] == b"n+2\0":
        return eight_bits(_nifti(stream, version=1 if start[344:] == b"n+1\0" else 2))
    return None


def _nifti(stream: io.BufferedIOBase, version: int) -> NDArray[Any]:
    """Axial slices first, with the axes in one order however the scanner stored them."""
    nibabel = medical_package("nibabel", "NIfTI")
    stream.seek(0)
    image = (nibabel.Nifti1Image if version == 1 else nibabel.Nifti2Image).from_stream(stream)
    require_size(image.shape)
    return np.asarray((nibabel.as_closest_canonical(image) if image.ndim > 2 else image).dataobj).T

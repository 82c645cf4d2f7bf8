"""From an image file to a model's input.

Each released image model has this code as one file, so it imports nothing of mixmin. It needs numpy and
Pillow, and names any other package that a file turns out to need.
"""

from __future__ import annotations

import numpy as np
from PIL import Image

from .arrays import is_nifti, is_npy, nifti_pixels, npy_pixels
from .dicom import dicom_pixels, is_dicom
from .pictures import picture_pixels
from .pixels import Pixels, Shape, as_array, as_image, package, squeezed


def read_pixels(data: bytes, shape: Shape) -> Pixels:
    """The whole picture, squashed to `shape`. Each image is scaled by itself, never by a data set's range."""
    is_volume = len(shape) == 4
    if is_dicom(data):
        pixels = dicom_pixels(data)
    elif is_npy(data):
        pixels = npy_pixels(data, is_volume=is_volume)
    elif is_nifti(data):
        pixels = nifti_pixels(data)
    else:
        pixels = picture_pixels(data)
    pixels = squeezed(pixels, len(shape) - 1)
    return _resized_volume(pixels, shape) if is_volume else _resized_picture(pixels, shape)


def _resized_picture(pixels: Pixels, shape: Shape) -> Pixels:
    if pixels.ndim != 3:
        raise ValueError(f"it has the shape {pixels.shape[:-1]}; a volume needs a 3D model")
    image = as_image(pixels).convert("L" if shape[0] == 1 else "RGB")
    return as_array(image.resize((shape[2], shape[1]), Image.Resampling.BICUBIC)).transpose(2, 0, 1)


def _resized_volume(voxels: Pixels, shape: Shape) -> Pixels:
    size = voxels.shape[:-1]
    if len(size) != 3:
        raise ValueError(
            f"it has the shape {size}, and a 3D model takes volumes with 3 axes: NIfTI, .npy, or DICOM with "
            "several frames"
        )
    if voxels.shape[-1] not in (1, shape[0]):
        voxels = np.stack([as_array(as_image(frame).convert("L")) for frame in voxels])
    zoom, factors = package("scipy.ndimage", "a volume").zoom, np.divide(shape[1:], size)
    channels = np.moveaxis(voxels, -1, 0)
    resized = [zoom(channel, factors, order=1, mode="nearest", grid_mode=True) for channel in channels]
    return np.broadcast_to(resized, shape)

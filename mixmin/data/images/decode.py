"""From the bytes of an image or a volume to pixels of one shape, with faults as mixmin's errors."""

from __future__ import annotations

from mixmin.data.images.preprocessing import read_pixels
from mixmin.data.images.preprocessing.pixels import Pixels, Shape
from mixmin.data.skipped import unreadable

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jp2", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"),
    *(".dcm", ".dicom", ".npy", ".nii", ".nii.gz"),
)


def decode(data: bytes, shape: Shape) -> Pixels:
    with unreadable("the image"):
        return read_pixels(data, shape)

"""PNG, JPEG and the other formats that Pillow reads."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from .pixels import Pixels, as_array, eight_bits, require_size
from .tiff import has_several_pages, is_plain, tiff_image

_FORMATS = ("PNG", "JPEG", "JPEG2000", "BMP", "GIF", "TIFF", "WEBP", "PPM")
# Of a PNG with 16 bits and several channels Pillow keeps the high bytes, which are nearly black where a
# detector filled 12 bits. These raw modes unpack the low bytes, into these channels.
_LOW_BYTES = {"RGB;16B": ("RGB;16L", [0, 1, 2]), "RGBA;16B": ("RGBA;16L", [0, 1, 2]), "LA;16B": ("RGBA", [1])}

# An editor's history is often larger than the 1 MB that Pillow allows one chunk. The limit on all text stays.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


def picture_pixels(data: bytes) -> Pixels:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        if data.startswith(tuple(TiffImagePlugin.PREFIXES)):
            return _pixels(tiff_image(data))
        raise ValueError(f"it is none of {', '.join(_FORMATS)}, DICOM, NIfTI or .npy") from None
    require_size(image.size)
    if _has_several_frames(image):
        raise ValueError("it has several frames; save the one that is meant")
    if isinstance(image, TiffImagePlugin.TiffImageFile) and not is_plain(image):
        return _pixels(tiff_image(data))
    if image.format == "PNG" and image.tile[0].args in _LOW_BYTES:
        return _deep_png(data)
    return _pixels(image)


def _has_several_frames(image: Image.Image) -> bool:
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return has_several_pages(image)
    # A camera's JPEG carries its preview as a second frame.
    return image.format != "MPO" and getattr(image, "is_animated", False)


def _pixels(image: Image.Image) -> Pixels:
    ImageOps.exif_transpose(image, in_place=True)
    # Pillow's own conversion would clip everything above 255 to white.
    if image.mode[0] in "IF":
        return eight_bits(as_array(image))
    if "transparency" in image.info:
        image = image.convert("RGBA")
    return as_array(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))


def _deep_png(data: bytes) -> Pixels:
    high, low = (Image.open(io.BytesIO(data), formats=["PNG"]) for _ in range(2))
    raw_mode, channels = _LOW_BYTES[str(low.tile[0].args)]
    low.tile = [low.tile[0]._replace(args=raw_mode)]
    high_bytes, low_bytes = (np.asarray(ImageOps.exif_transpose(half))[..., channels] for half in (high, low))
    return eight_bits(256 * high_bytes.astype(np.uint16) + low_bytes)

"""PNG, JPEG and the other formats that Pillow reads."""

from __future__ import annotations

import io
import zlib
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageFile, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from .pixels import Pixels, as_array, eight_bits, of_depth, package, require_size, stretched, turned
from .tiff import is_plain, tiff_pixels

_FORMATS = ("PNG", "JPEG", "JPEG2000", "BMP", "GIF", "TIFF", "WEBP", "PPM")
# Of a PNG with 16 bits and several channels Pillow keeps the high bytes, which are nearly black where a
# detector filled 12 bits. These raw modes unpack the low bytes, into these channels.
_LOW_BYTES = {"RGB;16B": ("RGB;16L", [0, 1, 2]), "RGBA;16B": ("RGBA;16L", [0, 1, 2]), "LA;16B": ("RGBA", [1])}


def picture_pixels(data: bytes) -> Pixels:
    data = _without_long_text(data) if data.startswith(b"\x89PNG") else data
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        if data.startswith(tuple(TiffImagePlugin.PREFIXES)):
            return tiff_pixels(data)
        if data.startswith(b"\x89PNG"):
            raise ValueError("it is a PNG with a damaged chunk") from None
        raise ValueError(f"it is none of {', '.join(_FORMATS)}, DICOM, NIfTI or .npy") from None
    require_size(image.size)
    if isinstance(image, TiffImagePlugin.TiffImageFile) and not is_plain(image):
        return tiff_pixels(data)
    # A camera's JPEG carries its preview as a second frame.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        raise ValueError("it has several frames; save the one that is meant")
    deep = _DEEP_READERS.get(str(image.format))
    pixels = deep(data, image) if deep else None
    return turned(_loaded_pixels(image) if pixels is None else pixels, orientation(image))


def orientation(image: Image.Image) -> object:
    """Damaged metadata does not damage the pixels. Pillow turns a TIFF as it loads it, and drops the tag."""
    with suppress(SyntaxError):
        return image.getexif().get(ExifTags.Base.Orientation)
    return None


def _loaded_pixels(image: Image.Image) -> Pixels:
    # Pillow's own conversion would clip everything above 255 to white.
    if image.mode[0] in "IF":
        return eight_bits(as_array(image))
    if "transparency" in image.info:
        image = image.convert("RGBA")
    return as_array(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))


def _deep_png(data: bytes, high: Image.Image) -> Pixels | None:
    low = Image.open(io.BytesIO(data), formats=["PNG"])
    if low.tile[0].args not in _LOW_BYTES:
        return None
    raw_mode, channels = _LOW_BYTES[str(low.tile[0].args)]
    low.tile = [low.tile[0]._replace(args=raw_mode)]
    return eight_bits(256 * as_array(high)[..., channels].astype(np.uint16) + as_array(low)[..., channels])


def _deep_jpeg_2000(data: bytes, _: Image.Image) -> Pixels | None:
    """Pillow rounds a deep white over to black. The codestream's first segment has the sign and the depth."""
    is_signed, highest_bit = divmod(data[data.index(b"\xff\x4f\xff\x51") + 42], 128)
    if highest_bit < 8 and not is_signed:
        return None
    values = np.atleast_3d(package("imagecodecs", "JPEG 2000 of more than 8 bits").jpeg2k_decode(data))
    return of_depth(values[..., : 3 if values.shape[-1] > 2 else 1], highest_bit + 1)


def _deep_ppm(data: bytes, image: ImageFile.ImageFile) -> Pixels | None:
    codec, _, start, arguments = image.tile[0]
    if codec != "ppm" or not isinstance(arguments, tuple) or (white := arguments[-1]) < 256:
        return None
    shape = (image.height, image.width, len(image.getbands()))
    values = np.frombuffer(data, ">u2", np.prod(shape), start).reshape(shape)
    return eight_bits(values) if white == 2**16 - 1 else stretched(values, 0, white)


_DEEP_READERS: dict[str, Callable[[bytes, ImageFile.ImageFile], Pixels | None]] = {
    "PNG": _deep_png,
    "JPEG2000": _deep_jpeg_2000,
    "PPM": _deep_ppm,
}
"""For the files of which Pillow would lose bits. Each gives None for the others."""


def _without_long_text(png: bytes) -> bytes:
    """An editor's history is often longer than Pillow allows a compressed chunk to be."""
    kept, start, limit = [png[:8]], 8, PngImagePlugin.MAX_TEXT_CHUNK
    while start < len(png):
        chunk = png[start : start + 12 + int.from_bytes(png[start : start + 4], "big")]
        start, unpacked = start + len(chunk), b""
        if chunk[4:8] in (b"zTXt", b"iTXt", b"iCCP"):
            body = chunk[8:-4].partition(b"\0")[2]
            with suppress(zlib.error):
                packed = body[2:].split(b"\0", 2)[-1] if chunk[4:8] == b"iTXt" else body[1:]
                unpacked = zlib.decompressobj().decompress(packed, limit)
        kept.append(chunk if len(unpacked) < limit else b"")
    return b"".join(kept)

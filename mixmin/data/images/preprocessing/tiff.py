"""The TIFF files that Pillow would refuse or misread: deep colour, planes, signs and floats."""

from __future__ import annotations

import io

import numpy as np
from PIL import ExifTags, Image, ImageSequence
from PIL.TiffImagePlugin import TiffImageFile

from .pixels import Values, as_image, eight_bits, package, require_size, stretched

_TAGS = ExifTags.Base
_BLACK_IS_ZERO, _RGB = 1, 2
_IN_PLANES = 2
_PREVIEW_OR_MASK = 0b101
_NUM_COLOURS = {"MINISWHITE": 1, "MINISBLACK": 1, "PALETTE": 1, "RGB": 3, "YCBCR": 3, "SEPARATED": 4}


def is_plain(image: TiffImageFile) -> bool:
    """Whether Pillow reads all of it, so that the usual files need no other package."""
    tags = image.tag_v2
    bits, sense = tags.get(_TAGS.BitsPerSample, (1,)), tags.get(_TAGS.PhotometricInterpretation)
    if tags.get(_TAGS.PlanarConfiguration) == _IN_PLANES and (sense, len(bits)) != (_RGB, 3):
        return False
    is_grey = bits == (16,) and sense == _BLACK_IS_ZERO
    return set(tags.get(_TAGS.SampleFormat, (1,))) == {1} and (max(bits) <= 8 or is_grey)


def has_several_pages(image: TiffImageFile) -> bool:
    """Thumbnails, masks and the smaller levels of a pyramid do not count."""
    pages = (image.tag_v2.get(_TAGS.NewSubfileType, 0) for _ in ImageSequence.Iterator(image))
    next(pages)
    several = any(not kind & _PREVIEW_OR_MASK for kind in pages)
    image.seek(0)
    return several


def tiff_image(data: bytes) -> Image.Image:
    tifffile = package("tifffile", "this kind of TIFF")
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        if any(not other.subfiletype & _PREVIEW_OR_MASK for other in file.pages[1:]) or page.imagedepth > 1:
            raise ValueError("it has several frames; save the one that is meant")
        sense = tifffile.PHOTOMETRIC(page.photometric).name
        num_colours, num_samples = _NUM_COLOURS.get(sense, 0), page.samplesperpixel
        if not num_colours or num_samples not in (num_colours, num_colours + 1):
            raise ValueError(f"it is {sense} with {num_samples} channels; save it as grey or RGB")
        require_size((page.imagelength, page.imagewidth))
        values = page.asarray(maxworkers=1)
        values = np.moveaxis(values, page.axes.index("S"), -1) if "S" in page.axes else values[..., None]
        values, alpha = values[..., :num_colours], values[..., num_colours:]
        if page.extrasamples == (tifffile.EXTRASAMPLE.ASSOCALPHA,) and alpha.any():
            values = _unmultiplied(values, alpha, page.bitspersample)
        if sense == "PALETTE":
            pixels = stretched(page.colormap.T[values[..., 0].astype(np.intp)], 0, 2**16 - 1)
        elif values.dtype.kind == "u" and (page.bitspersample % 8 or sense == "SEPARATED"):
            pixels = stretched(values, 0, 2**page.bitspersample - 1)
        else:
            pixels = eight_bits(values)
        orientation = int(page.tags.valueof(_TAGS.Orientation.value, 1))
        if (
            sense == "YCBCR"
            and page.compression == tifffile.COMPRESSION.JPEG
            and page.planarconfig != _IN_PLANES
        ):
            sense = "RGB"  # JPEG's decoder has converted it.
    if mode := {"SEPARATED": "CMYK", "YCBCR": "YCbCr"}.get(sense):
        image = Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes())
    else:
        image = as_image(~pixels if sense == "MINISWHITE" else pixels)
    image.getexif()[_TAGS.Orientation] = orientation
    return image


def _unmultiplied(values: Values, alpha: Values, bits: int) -> Values:
    """Associated alpha has been multiplied into the colours."""
    colours = np.divide(values, alpha, out=np.zeros(values.shape), where=alpha > 0).clip(0, 1)
    return colours if values.dtype.kind == "f" else np.rint(colours * (2**bits - 1)).astype(values.dtype)

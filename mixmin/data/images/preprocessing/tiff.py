"""The TIFF files that Pillow would refuse or misread: deep colour, planes, signs, floats and pages."""

from __future__ import annotations

import io
import re
from typing import TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

from .pixels import (
    Pixels,
    Values,
    as_array,
    of_depth,
    outside_as_nan,
    package,
    require_size,
    stretched,
    turned,
)

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

_TAGS = ExifTags.Base
_BLACK_IS_ZERO, _RGB = 1, 2
_IN_PLANES = 2
_NO_DATA = 42113
_PREVIEW_OR_MASK = 0b101
# None, the three of fax machines, LZW, two of JPEG, two of Deflate, and PackBits.
_USUAL_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32946, 32773)
_STACK = re.compile(r'^images=|"truncated": true', re.MULTILINE)
_NUM_COLOURS = {"MINISWHITE": 1, "MINISBLACK": 1, "PALETTE": 1, "RGB": 3, "YCBCR": 3, "SEPARATED": 4}


def is_plain(image: TiffImageFile) -> bool:
    """Whether Pillow reads all of it, so that the usual files need no other package."""
    tags = image.tag_v2
    bits, sense = tags.get(_TAGS.BitsPerSample, (1,)), tags.get(_TAGS.PhotometricInterpretation)
    return (
        not (tags.next or _TAGS.SubIFDs in tags or _STACK.search(str(tags.get(_TAGS.ImageDescription))))
        and (max(bits) <= 8 or (bits == (16,) and sense == _BLACK_IS_ZERO and _NO_DATA not in tags))
        and set(tags.get(_TAGS.SampleFormat, (1,))) == {1}
        and (tags.get(_TAGS.PlanarConfiguration) != _IN_PLANES or (sense, len(bits)) == (_RGB, 3))
        and tags.get(_TAGS.Compression, 1) in _USUAL_COMPRESSIONS
        # Before version 13, Pillow takes such a file for a truncated one.
        and (tags.get(_TAGS.YCbCrSubSampling), tags.get(_TAGS.Compression)) != ((1, 1), 1)
        and max(tags.get(_TAGS.ColorMap, (256,))) > 255
    )


def tiff_pixels(data: bytes) -> Pixels:
    tifffile = package("tifffile", "this kind of TIFF")
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = _only_page(file)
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
        if (
            sense == "YCBCR"
            and page.compression == tifffile.COMPRESSION.JPEG
            and page.planarconfig != _IN_PLANES
        ):
            sense = "RGB"  # JPEG's decoder has converted it.
        return turned(_shown(values, sense, page), page.tags.valueof(_TAGS.Orientation.value))


def _only_page(file: TiffFile) -> TiffPage:
    """Thumbnails, masks and the smaller levels of a pyramid do not count."""
    first = file.pages.first
    pages = [page.aspage() for page in (*file.pages, *(first.pages or ()))]
    page, *others = [page for page in pages if not page.subfiletype & _PREVIEW_OR_MASK] or [first]
    # ImageJ gives a large stack one directory, for its first slice.
    if others or page.imagedepth > 1 or (_STACK.search(page.description) and file.series[0].size > page.size):
        raise ValueError("it has several frames; save the one that is meant")
    only: TiffPage = page
    return only


def _shown(values: Values, sense: str, page: TiffPage) -> Pixels:
    if sense == "PALETTE" and (colours := page.colormap) is not None:
        # Old programs wrote 8 bits where the standard has 16.
        return stretched(colours.T, 0, 255 if colours.max() < 256 else 2**16 - 1)[
            values[..., 0].astype(np.intp)
        ]
    if sense == "SEPARATED" and values.dtype.kind == "u":
        pixels = stretched(values, 0, 2**page.bitspersample - 1)
    elif _NO_DATA in page.tags and page.bitspersample > 8:
        pixels = of_depth(outside_as_nan(values, values == page.nodata), page.bitspersample)
    else:
        pixels = of_depth(values, page.bitspersample)
    if mode := {"SEPARATED": "CMYK", "YCBCR": "YCbCr"}.get(sense):
        return as_array(
            Image.frombytes(mode, (page.imagewidth, page.imagelength), pixels.tobytes()).convert("RGB")
        )
    return ~pixels if sense == "MINISWHITE" else pixels


def _unmultiplied(values: Values, alpha: Values, bits: int) -> Values:
    """Associated alpha has been multiplied into the colours."""
    colours = np.divide(values, alpha, out=np.zeros(values.shape), where=alpha > 0).clip(0, 1)
    return colours if values.dtype.kind == "f" else np.rint(colours * (2**bits - 1)).astype(values.dtype)

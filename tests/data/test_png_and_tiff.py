"""Every bit depth, channel layout and photometric sense, written by other code than reads it."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from mixmin.data.images.decode import decode
from mixmin.errors import InputError
from tests.data.samples import SIDE, encoded, picture

COLOURS = picture(3, (SIDE, SIDE, 3))
GREYS = COLOURS[..., :1]
ALPHA = picture(4, (SIDE, SIDE, 1))


def shown(data):
    return decode(data, (3, SIDE, SIDE)).transpose(1, 2, 0).tolist()


def in_colour(pixels):
    return np.broadcast_to(pixels, COLOURS.shape).tolist()


def at_depth(pixels, bits):
    return np.rint(pixels * ((2**bits - 1) / 255)).astype(np.min_scalar_type(2**bits - 1))


def as_shown(pixels, bits):
    return in_colour(np.rint(at_depth(pixels, bits) * (255 / (2**bits - 1))))


def png(values, depth, colour_type, **chunks):
    """From the specification's own layout."""
    bits = np.unpackbits(values.astype(">u2").reshape(SIDE, -1, 1).view(np.uint8), axis=-1)[..., -depth:]
    lines = b"".join(b"\0" + np.packbits(line).tobytes() for line in bits)
    header = struct.pack(">IIBBBBB", SIDE, SIDE, depth, colour_type, 0, 0, 0)
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(lines), "IEND": b""}
    named = (name.encode() + content for name, content in chunks.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in named
    )


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_a_shallow_grey_png(depth):
    assert shown(png(at_depth(GREYS, depth), depth, 0)) == as_shown(GREYS, depth)


@pytest.mark.parametrize(("depth", "filled"), [(8, 8), (16, 16), (16, 12), (16, 10)])
@pytest.mark.parametrize("colour_type", [0, 2, 4, 6])
def test_each_colour_type_of_png(colour_type, depth, filled):
    pixels = COLOURS if colour_type & 2 else GREYS
    values = np.dstack([at_depth(pixels, filled), *[at_depth(ALPHA, depth)] * (colour_type >= 4)])
    assert shown(png(values, depth, colour_type)) == in_colour(pixels)


@pytest.mark.parametrize("depth", [1, 2, 4, 8])
def test_a_png_with_a_palette(depth):
    palette, indices = picture(5, (2**depth, 3)), at_depth(GREYS, depth)
    assert shown(png(indices, depth, 3, PLTE=palette.tobytes())) == palette[indices[..., 0]].tolist()


def test_a_png_with_megabytes_of_metadata():
    notes = PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "edit " * 400_000, zip=True)
    assert shown(encoded(COLOURS, pnginfo=notes, icc_profile=bytes(2_000_000))) == COLOURS.tolist()


def tiff(values, photometric, *, planar=False, **options):
    file = io.BytesIO()
    if values.shape[-1] > 1:
        options["planarconfig"] = "separate" if planar else "contig"
        values = np.moveaxis(values, -1, 0) if planar else values
    tifffile.imwrite(file, values.squeeze(), photometric=photometric, metadata=None, **options)
    return file.getvalue()


LAYOUTS = {
    "plain": {},
    "big-endian": {"byteorder": ">"},
    "planar": {"planar": True},
    "lzw": {"compression": "lzw", "predictor": True},
    "planar deflate": {"planar": True, "compression": "zlib"},
    "tiled bigtiff": {"tile": (16, 16), "bigtiff": True},
}
SENSES = {
    "minisblack": (GREYS, GREYS),
    "miniswhite": (255 - GREYS, GREYS),
    "rgb": (COLOURS, COLOURS),
    "separated": (np.dstack([255 - COLOURS, 0 * GREYS]), COLOURS),
}


@pytest.mark.parametrize("has_alpha", [False, True])
@pytest.mark.parametrize("kind", ["uint8", "uint16", "int16", "uint32", "float16", "float32", "float64"])
@pytest.mark.parametrize("sense", SENSES)
def test_each_sense_and_type_of_tiff(sense, kind, has_alpha):
    stored, expected = SENSES[sense]
    stored = np.dstack([stored, *[ALPHA] * has_alpha])
    bits = {"uint8": 8, "uint16": 16, "int16": 12, "uint32": 16}.get(kind)
    values = (at_depth(stored, bits) if bits else stored / 255).astype(kind)
    if (sense, kind) == ("separated", "uint32"):
        values *= 2**16 + 1
    for layout, options in LAYOUTS.items():
        data = tiff(values, sense, extrasamples=["unassalpha"] * has_alpha or None, **options)
        assert shown(data) == in_colour(expected), layout


@pytest.mark.parametrize("sense", ["minisblack", "miniswhite"])
def test_a_tiff_of_one_bit(sense):
    bright = GREYS > 127
    assert shown(tiff(bright ^ (sense == "miniswhite"), sense)) == in_colour(255 * bright)


@pytest.mark.parametrize("bits", [8, 16])
def test_a_tiff_with_a_palette(bits):
    palette, indices = picture(5, (2**bits, 3)), at_depth(GREYS, bits)
    data = tiff(indices, "palette", colormap=at_depth(palette.T, 16))
    assert shown(data) == palette[indices[..., 0]].tolist()


@pytest.mark.parametrize("planar", [False, True])
def test_a_tiff_in_ycbcr(planar):
    values = np.dstack([GREYS, np.full((SIDE, SIDE, 2), 128, dtype=np.uint8)])
    assert shown(tiff(values, "ycbcr", planar=planar, subsampling=(1, 1))) == in_colour(GREYS)


def test_a_tiff_in_cielab():
    """A lightness of 50 is the grey 119 of sRGB."""
    values = np.zeros((SIDE, SIDE, 3), dtype=np.uint8)
    values[..., 0] = 128
    np.testing.assert_allclose(shown(tiff(values, "cielab")), 119, atol=1)


@pytest.mark.parametrize("bits", [8, 16])
def test_a_tiff_whose_colours_are_multiplied_by_alpha(bits):
    colours = COLOURS // 5 * 5
    values = at_depth(np.dstack([colours // 5, np.full_like(GREYS, 51)]), bits)
    assert shown(tiff(values, "rgb", extrasamples=["assocalpha"])) == colours.tolist()


@pytest.mark.parametrize("bits", [8, 16])
def test_a_tiff_is_turned_as_its_tag_says(bits):
    data = tiff(np.rot90(at_depth(COLOURS, bits)), "rgb", extratags=[(274, "H", 1, 6)])
    assert shown(data) == COLOURS.tolist()


IMAGE, THUMBNAIL = (COLOURS, {}), (COLOURS[::2, ::2], {"subfiletype": 1})


@pytest.mark.parametrize(
    "pages",
    [
        [IMAGE, THUMBNAIL],
        [THUMBNAIL, IMAGE],
        [(THUMBNAIL[0], {"subfiletype": 1, "subifds": 1}), IMAGE],
        [IMAGE, (GREYS[..., 0] > 0, {"subfiletype": 4, "photometric": "mask"})],
    ],
)
def test_thumbnails_and_masks_are_passed_over(pages):
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for values, options in pages:
            writer.write(values, **{"photometric": "rgb"} | options)
    assert shown(file.getvalue()) == COLOURS.tolist()


def test_a_stack_with_one_directory_is_not_read_as_its_first_slice():
    file = io.BytesIO()
    tifffile.imwrite(file, picture(0, (5, SIDE, SIDE)), imagej=True, truncate=True)
    with pytest.raises(InputError, match="several frames"):
        shown(file.getvalue())


def test_no_data_is_black():
    values = np.where(ALPHA < 50, -9999, GREYS / 255).astype(np.float32)
    data = tiff(values, "minisblack", extratags=[(42113, "s", 0, "-9999")])
    assert shown(data) == in_colour(GREYS * (ALPHA >= 50))


def jpeg_2000(values, **options):
    return imagecodecs.jpeg2k_encode(values, reversible=True, **options)


WHITE = np.full_like(COLOURS, 255)
OTHERS = {
    "webp in tiff": (tiff(COLOURS, "rgb", compression="webp", compressionargs={"lossless": True}), COLOURS),
    "an 8-bit palette": (tiff(GREYS, "palette", colormap=np.tile(np.arange(256, dtype="u2"), (3, 1))), GREYS),
    "jpeg 2000, deep white": (jpeg_2000(at_depth(WHITE, 16)), WHITE),
    "jpeg 2000, 12 bits in 16": (jpeg_2000(at_depth(COLOURS, 12)), COLOURS),
    "jpeg 2000, dark": (jpeg_2000(at_depth(GREYS // 5, 12)[..., 0], bitspersample=12), GREYS // 5),
    "ppm, 12 bits in 16": (b"P6 8 8 65535 " + at_depth(COLOURS, 12).astype(">u2").tobytes(), COLOURS),
    "pgm, dark": (b"P5 8 8 4095 " + at_depth(GREYS // 5, 12).astype(">u2").tobytes(), GREYS // 5),
    "png with empty exif": (png(GREYS, 8, 0, eXIf=bytes(16)), GREYS),
}


@pytest.mark.parametrize("form", OTHERS)
def test_other_deep_or_odd_files(form):
    data, expected = OTHERS[form]
    assert shown(data) == in_colour(expected)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_agrees_with_pillow(orientation, kind):
    exif = Image.Exif()
    exif[274] = orientation
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(COLOURS, exif=exif))))
    assert shown(encoded(COLOURS, kind, exif=exif)) == np.asarray(expected).tolist()


def test_channels_that_are_not_colours_are_refused():
    with pytest.raises(InputError, match="MINISBLACK with 5 channels"):
        shown(tiff(picture(0, (SIDE, SIDE, 5)), "minisblack"))

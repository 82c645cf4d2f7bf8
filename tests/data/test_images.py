"""Each way of saving one picture gives the same pixels."""

import base64
import gzip
import io
import json
import struct
import sys
import zlib

import nibabel
import numpy as np
import pytest
from PIL import Image

from mixmin.data.images import records as image_records
from mixmin.data.images.decode import decode
from mixmin.errors import InputError
from tests.data.samples import (
    GREY,
    SIDE,
    encoded,
    npy,
    picture,
    pixels_of,
    private_images,
    seeds_of,
    unlabelled,
    write,
    write_pictures,
)

PICTURE = picture()
VOXELS = picture(1, (4, 5, 6))
VOLUME = (1, *VOXELS.shape)


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(np.rot90(PICTURE).copy(), exif=exif)


def palette(**options):
    image = Image.fromarray(255 - PICTURE).convert("P")
    image.putpalette([255 - index for index in range(256) for _ in "rgb"])
    return encoded(image, **options)


FORMS = {
    "8 bits": encoded(PICTURE),
    "16 bits": encoded(PICTURE.astype(np.uint16) * 257),
    "12 bits in 16": encoded(np.rint(PICTURE * (4095 / 255)).astype(np.uint16)),
    "16-bit tiff": encoded(PICTURE.astype(np.uint16) * 257, "TIFF"),
    "float tiff": encoded(PICTURE.astype(np.float32) / 255, "TIFF"),
    "rgb": encoded(np.dstack([PICTURE] * 3)),
    "rgba": encoded(np.dstack([*[PICTURE] * 3, np.full_like(PICTURE, 255)])),
    "grey with alpha": encoded(Image.fromarray(PICTURE).convert("LA")),
    "cmyk": encoded(Image.fromarray(PICTURE).convert("CMYK"), "TIFF"),
    "palette": palette(),
    "palette with transparency": palette(transparency=bytes([0, 128])),
    "exif rotation": turned(),
    "bmp": encoded(PICTURE, "BMP"),
    "webp": encoded(PICTURE, "WEBP", lossless=True),
    "npy": npy(PICTURE),
    "npy of floats": npy(PICTURE.astype(float)),
    "npy with channels first": npy(np.stack([PICTURE] * 3)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_picture(form, channels):
    assert decode(FORMS[form], (channels, SIDE, SIDE)).tolist() == [PICTURE.tolist()] * channels


def nifti(values, affine, kind=nibabel.Nifti1Image):
    return kind(values, np.array(affine, dtype=float)).to_bytes()


VOLUMES = {
    "npy": npy(VOXELS),
    "npy with a channel": npy(VOXELS[None]),
    "nifti": nifti(VOXELS.T, np.eye(4)),
    "nifti 2": nifti(VOXELS.T, np.eye(4), nibabel.Nifti2Image),
    "gzipped": gzip.compress(nifti(VOXELS.T, np.eye(4))),
    "mirrored": nifti(VOXELS.T[::-1], np.diag([-1, 1, 1, 1])),
    "other axes": nifti(VOXELS, np.eye(4)[:, [2, 1, 0, 3]]),
    "16 bits": nifti(VOXELS.T.astype(np.uint16) * 257, np.eye(4)),
}


@pytest.mark.parametrize("form", VOLUMES)
def test_each_form_of_volume(form):
    assert decode(VOLUMES[form], VOLUME).tolist() == [VOXELS.tolist()]


def test_a_nifti_slice_is_turned_as_a_volume_is_and_may_have_colours():
    assert decode(nifti(PICTURE.T[::-1], np.diag([-1, 1, 1, 1])), GREY).tolist() == [PICTURE.tolist()]
    colours = picture(2, (3, SIDE, SIDE))
    assert decode(nifti(colours.T[:, :, None, None], np.eye(4)), colours.shape).tolist() == colours.tolist()


@pytest.mark.parametrize("outside", [np.nan, -np.inf])
def test_what_lies_outside_a_mask_is_black(outside):
    values, expected = VOXELS.astype(np.float32), VOXELS.copy()
    values[0], expected[0] = outside, 0
    assert decode(nifti(values.T, np.eye(4)), VOLUME).tolist() == [expected.tolist()]


def png_that_claims(side):
    header = b"IHDR" + struct.pack(">II", side, side) + FORMS["8 bits"][24:29]
    return FORMS["8 bits"][:12] + header + struct.pack(">I", zlib.crc32(header)) + FORMS["8 bits"][33:]


def npy_that_claims(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
    return file.getvalue()


FAULTS = [
    (b"", GREY, "none of PNG"),
    (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", GREY, "none of PNG"),
    (FORMS["8 bits"][:60], GREY, "cannot be read"),
    (png_that_claims(13_000), GREY, "more than 150,000,000 pixels"),
    (png_that_claims(100_000), GREY, "pixels"),
    (npy_that_claims((10**4, 10**4, 10**4)), VOLUME, "more than 600,000,000 values"),
    (npy(np.array([{}], dtype=object)), GREY, "a pickle is never loaded"),
    (npy(np.full((2, 2), np.nan)), GREY, "NaN"),
    (npy(picture(0, (5, 6, 7))), GREY, "needs a 3D model"),
    (FORMS["8 bits"], VOLUME, "takes volumes"),
    (VOLUMES["nifti"][:-20], VOLUME, "cannot be read"),
    (
        encoded(PICTURE, "TIFF", save_all=True, append_images=[Image.fromarray(picture(1))]),
        GREY,
        "several frames",
    ),
]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("data", "shape", "cause"), FAULTS, ids=[cause for _, _, cause in FAULTS])
def test_a_faulty_image_is_refused(data, shape, cause):
    with pytest.raises(InputError, match=cause):
        decode(data, shape)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "nibabel", None)
    with pytest.raises(InputError, match="NIfTI needs nibabel"):
        decode(VOLUMES["nifti"], VOLUME)


def test_a_folder_for_each_class(tmp_path, cache, caplog):
    write_pictures(tmp_path, ["Cat/ann/1.png", "Cat/bob/1.PNG", "dog/ann/2.png", "dog/.hidden.png"])
    write(tmp_path / "dog/3.heic", "a photo")
    records = private_images(tmp_path, cache, classes=["cat", "dog"], unit="folder", exclusive=True)
    assert records.labels.tolist() == [[1, 0], [1, 0], [0, 1]]
    assert (seeds_of(records), records.ids.tolist()) == ([0, 1, 2], ["ann", "bob", "ann"])
    assert caplog.text.count("3.heic") == 1


def test_a_folder_for_each_split_and_then_for_each_class(tmp_path, cache):
    write_pictures(tmp_path, ["test/cat/ann/1.png", "train/cat/bob/1.png", "train/dog/cy/1.png"])
    records = private_images(tmp_path, cache, classes=["cat", "dog"], unit="folder", keep=["split"])
    assert (records.labels.tolist(), records.ids.tolist()) == ([[1, 0], [1, 0], [0, 1]], ["ann", "bob", "cy"])
    assert records.attributes["split"].tolist() == ["test", "train", "train"]


def test_a_train_may_be_a_class(tmp_path, cache):
    write_pictures(tmp_path, ["bus/ann/1.png", "train/bob/1.png"])
    assert private_images(tmp_path, cache, classes=["bus", "train"]).labels.tolist() == [[1, 0], [0, 1]]


@pytest.fixture
def findings(tmp_path):
    write_pictures(tmp_path, ["a.png", "b.png"])
    rows = "a.png,1,Mass\nb.png,1,Clear\na.png,1,Edema\na.png,2,Mass\nb.png,1,unknown\n"
    return write(tmp_path / "a.csv", f"image,id,labels\n{rows}")


def test_a_row_for_each_finding_is_joined_within_a_unit(findings, cache):
    records = private_images(findings, cache, unit="id", classes=["Mass", "Edema"])
    assert (seeds_of(records), records.ids.tolist()) == ([0, 1, 0], ["1", "1", "2"])
    assert records.labels.tolist() == [[1, 1], [-1, -1], [1, 0]]


def test_without_a_unit_each_private_row_is_one_and_none_is_joined(findings, cache):
    records = private_images(findings, cache, classes=["Mass", "Edema"])
    assert records.labels.tolist() == [[1, 0], [0, 0], [0, 1], [1, 0], [-1, -1]]
    assert "set `unit`" in records.doubts[-1]
    assert not private_images(
        findings, cache, classes=["Mass", "Edema"], unit="image", blank="unknown"
    ).doubts


def test_a_split_without_classes_is_no_label_unless_it_is_said_to_be(tmp_path, cache):
    write_pictures(tmp_path, ["cat/1.png", "test/1.png"])
    assert (
        "the folder 'test' is read as a label" in private_images(tmp_path, cache, classes=["cat"]).doubts[0]
    )
    assert not private_images(tmp_path, cache, classes=["cat"], aliases={"test": "test"}).doubts


def test_joining_leaves_the_digest_that_ledgers_hold(findings, cache, monkeypatch):
    joined = private_images(findings, cache, unit="id", classes=["Mass", "Edema"])
    monkeypatch.setattr(image_records, "join_repeats", lambda records, *_, **__: records)
    rows = private_images(findings, cache, unit="id", classes=["Mass", "Edema"])
    assert joined.digest() == rows.digest()
    assert joined.select(joined.ids == "1").digest() == rows.select(rows.ids == "1").digest()


@pytest.mark.parametrize(("path", "seeds"), [("b.png", [1]), ("*.png", [0, 1]), (".", [0, 1])])
def test_new_images_need_no_labels(tmp_path, cache, path, seeds):
    write_pictures(tmp_path, ["a.png", "b.png"])
    records = unlabelled(tmp_path / path, cache, keep=["file"], input="Image Index")
    assert seeds_of(records) == seeds
    assert records.attributes["file"][-1] == str(tmp_path / "b.png")


def test_images_in_base64(tmp_path, cache):
    cell = base64.b64encode(FORMS["8 bits"]).decode()
    lines = [json.dumps({"image": start + cell}) for start in ("", "data:image/png;base64,")]
    assert seeds_of(unlabelled(write(tmp_path / "a.jsonl", "\n".join(lines)), cache)) == [0, 0]


@pytest.fixture
def damaged(tmp_path):
    write_pictures(tmp_path, ["a.png", "b.png", "c.png"])
    write(tmp_path / "b.png", FORMS["8 bits"][:60])
    return write(tmp_path / "a.csv", "image,id,label\na.png,1,x\nb.png,2,y\nc.png,3,y\n")


def test_an_unreadable_image_is_named(damaged, cache):
    with pytest.raises(InputError, match=r"a\.csv, line 3, .*b\.png.*skip_unreadable"):
        unlabelled(damaged, cache)


def test_skipping_is_told_and_keeps_the_rest_in_line(damaged, cache, caplog):
    damaged.write_text(damaged.read_text().replace("c.png", "lost.png,4,x\nc.png"))
    for _ in ("decoded", "cached"):
        caplog.clear()
        records = private_images(
            damaged, cache, unit="id", classes=["x", "y"], keep=["image"], skip_unreadable=True
        )
        assert (seeds_of(records), records.ids.tolist()) == ([0, 2], ["1", "3"])
        assert records.labels.tolist() == [[1, 0], [0, 1]]
        assert records.attributes["image"].tolist() == ["a.png", "c.png"]
        assert caplog.text.count("b.png") == caplog.text.count("lost.png") == 1


def test_a_cache_made_while_skipping_hides_no_fault(damaged, cache):
    unlabelled(damaged, cache, skip_unreadable=True)
    with pytest.raises(InputError, match=r"b\.png"):
        unlabelled(damaged, cache)


def test_images_are_decoded_once_and_again_when_they_change(tmp_path, cache, monkeypatch):
    write_pictures(tmp_path, ["a.png", "b.png"])
    first = unlabelled(tmp_path, cache)
    with monkeypatch.context() as patch:
        patch.setattr(image_records, "decode", None)
        assert unlabelled(tmp_path, cache).digest() == first.digest()
    write(tmp_path / "b.png", encoded(picture(5), "BMP"))
    assert seeds_of(unlabelled(tmp_path, cache)) == [0, 5]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.png", "b.png"]


def test_a_damaged_cache_is_reported(tmp_path, cache):
    write_pictures(tmp_path, ["a.png"])
    (unlabelled(tmp_path, cache).store.folder / "rows.bin").write_bytes(b"short")
    with pytest.raises(InputError, match="is damaged"):
        unlabelled(tmp_path, cache)


def test_more_images_than_one_block(tmp_path, cache):
    write_pictures(tmp_path, [f"{number:03}.png" for number in range(70)])
    assert pixels_of(unlabelled(tmp_path, cache))[:, 0].tolist() == [
        picture(seed).tolist() for seed in range(70)
    ]

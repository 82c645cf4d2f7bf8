import io
import sys

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from mixmin.data.images.decode import decode
from mixmin.errors import InputError
from tests.data.samples import (
    GREY,
    dicom,
    encoded,
    picture,
    private_images,
    saved,
    seeds_of,
    unlabelled,
    write,
)

PICTURE = picture()
WIDE = PICTURE.astype(np.uint16)
TWELVE_BITS = np.rint(PICTURE * (4095 / 255)).astype(np.uint16)


def encapsulated(syntax, frame, stored=PICTURE, bits=None):
    dataset = dicom(stored, bits=bits)
    dataset.PixelData = encapsulate([frame])
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def run_lengths():
    dataset = dicom(TWELVE_BITS, bits=12)
    dataset.compress(uid.RLELossless)
    return dataset


def deflated():
    dataset = dicom(PICTURE)
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    return dataset


def with_table():
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [256, 100, 16])
    table.add_new("LUTData", "US", [257 * (255 - index) for index in range(256)])
    return dicom(355 - WIDE, VOILUTSequence=[table])


def table_of(entries, first, bits, kind="US"):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", kind, [len(entries), first, bits])
    table.add_new("LUTData", "OW", entries.tobytes())
    return [table]


def with_palette(indices, entries):
    dataset = dicom(indices, photometric="PALETTE COLOR")
    for colour in ("Red", "Green", "Blue"):
        dataset.add_new(
            f"{colour}PaletteColorLookupTableDescriptor", "US", [len(entries), 0, 8 * entries.itemsize]
        )
        dataset.add_new(f"{colour}PaletteColorLookupTableData", "OW", entries.tobytes())
    return dataset


RAMP = np.arange(4096, dtype=np.uint16)
FORMS = {
    "a long table of 8 bits": dicom(WIDE * 16, VOILUTSequence=table_of(RAMP // 16, 0, 8)),
    "a table of bytes": dicom(PICTURE, VOILUTSequence=table_of(RAMP[:256].astype(np.uint8), 0, 8)),
    "a table of 12 bits that says 16": dicom(TWELVE_BITS, VOILUTSequence=table_of(RAMP, 0, 16)),
    "a table from -1024, unsigned": dicom(
        TWELVE_BITS, RescaleSlope=1, RescaleIntercept=-1024, VOILUTSequence=table_of(RAMP, 2**16 - 1024, 12)
    ),
    "a modality table": dicom(255 - PICTURE, ModalityLUTSequence=table_of(257 * RAMP[255::-1], 0, 16)),
    "a long palette of 8 bits": with_palette(WIDE * 16, (RAMP // 16).astype(np.uint8)),
    "8 bits": dicom(PICTURE),
    "12 bits": dicom(TWELVE_BITS, bits=12),
    "16 bits": dicom(WIDE * 257),
    "rgb": dicom(np.dstack([PICTURE] * 3), photometric="RGB"),
    "monochrome1": dicom(4095 - TWELVE_BITS, bits=12, photometric="MONOCHROME1"),
    "window": dicom(WIDE + 1000, WindowCenter=1128, WindowWidth=256),
    "two windows": dicom(WIDE + 1000, WindowCenter=[1128, 40], WindowWidth=[256, 80]),
    "empty window": dicom(PICTURE, WindowCenter=None, WindowWidth=None),
    "inverted window": dicom(1255 - WIDE, photometric="MONOCHROME1", WindowCenter=1128, WindowWidth=256),
    "rescale": dicom(
        WIDE * 2 + 2048, RescaleSlope=0.5, RescaleIntercept=-1024, WindowCenter=128, WindowWidth=256
    ),
    "signed": dicom(PICTURE.astype(np.int16) - 100, WindowCenter=28, WindowWidth=256),
    "look-up table": with_table(),
    "rle": run_lengths(),
    "deflated": deflated(),
    "jpeg 2000": encapsulated(uid.JPEG2000Lossless, encoded(PICTURE, "JPEG2000", no_jp2=True)),
    "lossless jpeg": encapsulated(
        uid.JPEGLosslessSV1,
        imagecodecs.jpeg8_encode(TWELVE_BITS, lossless=True, predictor=1, bitspersample=12),
        TWELVE_BITS,
        12,
    ),
    "jpeg-ls": encapsulated(uid.JPEGLSLossless, imagecodecs.jpegls_encode(PICTURE)),
    "inverse shape": dicom(255 - PICTURE, PresentationLUTShape="INVERSE"),
    "inverse said twice": dicom(255 - PICTURE, photometric="MONOCHROME1", PresentationLUTShape="INVERSE"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_shows_the_same_picture(form):
    assert decode(saved(FORMS[form]), GREY).tolist() == [PICTURE.tolist()]


def bare(**encoding):
    file = io.BytesIO()
    pydicom.dcmwrite(file, pydicom.Dataset(dicom(PICTURE, PatientID="007")), **encoding)
    return file.getvalue()


OLD_FILES = {
    "no preamble": saved(dicom(PICTURE, PatientID="007"))[132:],
    "implicit": bare(implicit_vr=True, little_endian=True),
    "explicit": bare(implicit_vr=False, little_endian=True),
    "big-endian": bare(implicit_vr=False, little_endian=False),
    "no transfer syntax": bytes(128) + b"DICM" + bare(implicit_vr=True, little_endian=True),
}


@pytest.mark.parametrize("form", OLD_FILES)
def test_a_file_without_its_preamble_or_its_transfer_syntax(form, tmp_path, cache):
    write(tmp_path / "IM0001", OLD_FILES[form])
    records = unlabelled(tmp_path, cache, unit="PatientID")
    assert (seeds_of(records), records.ids.tolist()) == ([0], ["007"])


def groups(intercept):
    rescale, window, group = (pydicom.Dataset() for _ in range(3))
    rescale.update({"RescaleSlope": 1, "RescaleIntercept": intercept})
    window.update({"WindowCenter": 128, "WindowWidth": 256})
    group.update({"PixelValueTransformationSequence": [rescale], "FrameVOILUTSequence": [window]})
    return group


def test_an_enhanced_file_has_its_rescale_and_window_in_functional_groups():
    voxels = picture(1, (2, 6, 7))
    shared = dicom(voxels + np.uint16(1024), SharedFunctionalGroupsSequence=[groups(-1024)])
    by_frame = dicom(
        voxels + np.array([1024, 2000], dtype=np.uint16)[:, None, None],
        PerFrameFunctionalGroupsSequence=[groups(-1024), groups(-2000)],
    )
    for dataset in (shared, by_frame):
        assert decode(saved(dataset), (1, 2, 6, 7)).tolist() == [voxels.tolist()]


def in_stack(voxels, positions):
    frames = [pydicom.Dataset() for _ in positions]
    for frame, position in zip(frames, positions, strict=True):
        frame.FrameContentSequence = [pydicom.Dataset()]
        frame.FrameContentSequence[0].InStackPositionNumber = position
    return decode(saved(dicom(voxels, PerFrameFunctionalGroupsSequence=frames)), (1, *voxels.shape))[
        0
    ].tolist()


def test_slices_are_stacked_by_their_positions():
    voxels = picture(1, (4, 6, 7))
    assert in_stack(voxels[[0, 2, 1, 3]], [1, 3, 2, 4]) == in_stack(voxels, [1] * 4) == voxels.tolist()
    with pytest.raises(InputError, match="several echoes or times"):
        in_stack(voxels, [1, 2, 1, 2])


def test_a_dark_picture_with_a_palette_stays_dark():
    assert decode(saved(with_palette(PICTURE // 5, 257 * RAMP[:256])), GREY).tolist() == [
        (PICTURE // 5).tolist()
    ]


def test_padding_does_not_set_the_range():
    expected = PICTURE.copy()
    expected[0, :3] = 0, 0, 255
    stored = expected.astype(np.int16) * 8 - 1024
    stored[0, 0] = -32768
    dataset = dicom(stored)
    dataset.add_new("PixelPaddingValue", "SS", -32768)
    assert decode(saved(dataset), GREY).tolist() == [expected.tolist()]


@pytest.mark.parametrize("marker", [b"", b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\x01"])
def test_a_jpegs_colours_are_converted_once(marker):
    colours = picture(1, (8, 8, 3))
    jpeg = encoded(colours, "JPEG", subsampling=0)
    dataset = dicom(colours, photometric="YBR_FULL", PixelData=encapsulate([jpeg[:2] + marker + jpeg[2:]]))
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    np.testing.assert_allclose(decode(saved(dataset), (3, 8, 8)).astype(int), decode(jpeg, (3, 8, 8)), atol=1)


def test_a_colour_clip_is_a_volume():
    clip = picture(1, (5, 6, 7, 3))
    data = saved(dicom(clip, photometric="RGB"))
    assert decode(data, (3, 5, 6, 7)).tolist() == np.moveaxis(clip, -1, 0).tolist()
    np.testing.assert_allclose(decode(data, (1, 5, 6, 7))[0], clip @ [0.299, 0.587, 0.114], atol=0.51)


def test_lossy_jpeg_of_12_bits():
    jpeg = imagecodecs.jpeg8_encode(TWELVE_BITS, level=100, bitspersample=12)
    data = saved(encapsulated(uid.JPEGExtended12Bit, jpeg, TWELVE_BITS, 12))
    np.testing.assert_allclose(decode(data, GREY)[0].astype(int), PICTURE, atol=1)


def test_jpeg_inside_dicom():
    jpeg = encoded(PICTURE, "JPEG")
    assert (decode(saved(encapsulated(uid.JPEGBaseline8Bit, jpeg)), GREY) == decode(jpeg, GREY)).all()


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_windows_agree_with_pydicom(function):
    dataset = dicom(PICTURE, WindowCenter=90, WindowWidth=60, VOILUTFunction=function)
    expected = pydicom.pixels.apply_voi_lut(PICTURE, dataset)
    np.testing.assert_allclose(decode(saved(dataset), GREY)[0], expected, atol=0.51)


def test_frames_make_a_volume():
    voxels = picture(1, (5, 6, 7))
    assert decode(saved(dicom(voxels)), (1, 5, 6, 7)).tolist() == [voxels.tolist()]


def test_few_frames_are_not_taken_for_colours():
    with pytest.raises(InputError, match="needs a 3D model"):
        decode(saved(dicom(picture(1, (3, 8, 8)))), GREY)


def test_a_claim_of_too_many_pixels_is_refused():
    with pytest.raises(InputError, match="more than 150,000,000 pixels"):
        decode(saved(dicom(PICTURE, Rows=60_000, Columns=60_000)), GREY)


@pytest.fixture
def archive(tmp_path):
    images = [("A01", "007", "PA", "058Y"), ("A01", "007", "LL", "058Y"), ("A02", "7", "AP", "018M")]
    for seed, (study, patient, view, age) in enumerate(images):
        tags = {"AccessionNumber": study, "PatientID": patient, "ViewPosition": view, "PatientAge": age}
        write(tmp_path / f"scans/1.2.840.{seed}", saved(dicom(picture(seed), **tags)))
    return write(tmp_path / "reports.csv", "Accession,Mass\nA02,1\nA01,0\n")


JOIN = {"dicom_tag": "AccessionNumber", "input": "Accession", "labels": ["Mass"], "classes": ["Mass"]}


def test_a_table_joins_each_image_of_its_study(archive, cache):
    records = private_images(archive, cache, unit="PatientID", keep=["patient age"], **JOIN)
    assert (seeds_of(records), records.ids.tolist()) == ([2, 0, 1], ["7", "007", "007"])
    assert records.labels.tolist() == [[1], [0], [0]]
    assert records.attributes["patient age"].tolist() == ["1.5", "58", "58"]


def test_tags_filter_rows(archive, cache):
    frontal = {"ViewPosition": ["PA", "AP"]}
    assert seeds_of(private_images(archive, cache, where=frontal, **JOIN)) == [2, 0]
    assert seeds_of(unlabelled(archive.parent / "scans", cache, where=frontal)) == [0, 2]


def test_faults_of_a_join(archive, cache):
    with pytest.raises(InputError, match="did you mean 'AccessionNumber'"):
        private_images(archive, cache, **JOIN | {"dicom_tag": "AcessionNumber"})
    with pytest.raises(InputError, match="the unit id is missing"):
        private_images(archive, cache, unit="OtherPatientIDs", **JOIN)
    archive.write_text(archive.read_text() + "A03,1")
    with pytest.raises(InputError, match=r"line 4.*no DICOM file under .* has the AccessionNumber 'A03'"):
        private_images(archive, cache, **JOIN)


def test_a_missing_package_is_never_skipped(archive, cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(InputError, match="DICOM needs pydicom"):
        unlabelled(archive.parent / "scans", cache, skip_unreadable=True)


def test_a_missing_decoder_is_never_skipped(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(pydicom.pixels.get_decoder(uid.HTJ2KLossless), "_available", {})
    file = write(tmp_path / "a.dcm", saved(encapsulated(uid.HTJ2KLossless, b"\xff\x4f")))
    with pytest.raises(InputError, match=r"needs a decoder.*pylibjpeg"):
        unlabelled(file, cache, skip_unreadable=True)

"""A colleague without mixmin gets `predict`'s numbers from a raw file."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import mixmin
from mixmin.cli import main
from mixmin.config.sections import Model
from mixmin.models.families import initial_classifier
from mixmin.predicting import predict
from mixmin.tasks.modalities.image.modality import ImageModality
from tests.data import test_dicom, test_images
from tests.data.samples import encoded, picture, saved, write
from tests.data.test_png_and_tiff import COLOURS, at_depth, png, tiff
from tests.tiny import configure, write_run

pytestmark = pytest.mark.slow

FILES = {
    "grey.png": encoded(picture(1, (20, 30))),
    "12 bits.png": encoded(at_depth(picture(2), 12)),
    "12-bit colour.png": png(at_depth(COLOURS, 12), 16, 2),
    "palette.png": test_images.FORMS["palette"],
    "turned.png": test_images.FORMS["exif rotation"],
    "photo.jpg": encoded(picture(3, (40, 30, 3)), "JPEG"),
    "a.webp": test_images.FORMS["webp"],
    "a.bmp": test_images.FORMS["bmp"],
    "16 bits.tif": test_images.FORMS["16-bit tiff"],
    "inverted.tif": tiff(at_depth(COLOURS[..., :1], 16), "miniswhite"),
    "a.npy": test_images.FORMS["npy of floats"],
    "window.dcm": saved(test_dicom.FORMS["inverted window"]),
    "lossless.dcm": saved(test_dicom.FORMS["lossless jpeg"]),
    "slice.nii": test_images.nifti(picture(4), np.eye(4)),
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    keys = {"mixture__method": "uniform", "finetune__sample_rate": 1, "finetune__steps": 2}
    model = {"name": "test_resnet", "image_size": 16}
    return mixmin.run(configure(write_run(tmp_path_factory.mktemp("run")), model=model, **keys))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    return [str(write(folder / name, content)) for name, content in FILES.items()]


def predicted(folder, files):
    rows = predict(folder, files, None)
    return np.array([list(row.values())[1:] for row in rows])


def snippet(folder, index):
    return re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[index]


def test_the_cards_snippet_reads_each_format(release, files, monkeypatch):
    before = sorted(release.rglob("*"))
    monkeypatch.chdir(release)
    exec(snippet(release, 0), alone := {})
    ours = predicted(release / "model", files)
    assert np.ptp(ours, axis=0).min() > 1e-3
    np.testing.assert_allclose([alone["logits"](file).sigmoid() for file in files], ours, atol=1e-5)
    for file in files[:10]:
        with Image.open(file) as opened:
            assert torch.equal(alone["transform"](opened), alone["transform"](file)), file
    with Image.open(files[1]) as opened:
        assert torch.equal(alone["transform"](opened.copy()), alone["transform"](files[1]))
    assert sorted(release.rglob("*")) == before


def test_onnx_gives_the_same_without_mixmin_or_torch(release, files, tmp_path):
    out = tmp_path / "out"
    assert main(["export", "--model", str(release), "--onnx", "--out", str(out)]) == 0
    script = "import sys; sys.modules.update(mixmin=None, torch=None)\n" + snippet(out, -1)
    script += "print([predict(file).tolist() for file in sys.argv[1:]])"
    printed = subprocess.run(
        [sys.executable, "-c", script, *files], cwd=out, check=True, stdout=subprocess.PIPE
    )
    np.testing.assert_allclose(json.loads(printed.stdout), predicted(release / "model", files), atol=1e-5)
    assert b"site-packages" not in (out / "model.onnx").read_bytes()
    assert {"privacy.json", "privacy.html"} <= {file.name for file in out.iterdir()}


@pytest.mark.parametrize(
    ("model", "description"),
    [
        ({"name": "test_resnet", "readout": "stages"}, {"task": "multiclass", "classes": ("a", "b")}),
        (
            {"name": "resnet9_3d", "args": {"width": 2}},
            {
                "task": "regression",
                "classes": ("age",),
                "label": {"centre": 50, "scale": 9, "low": 0, "high": 99},
            },
        ),
    ],
)
def test_export_checks_onnx_against_predict(model, description, tmp_path, capsys):
    classifier = initial_classifier(Model(image_size=16, **model), None, description["classes"])
    exported = ImageModality.export(classifier, description, tmp_path)
    (tmp_path / "mixmin.json").write_text(json.dumps({"format": 1, **description, **exported}))
    assert main(["export", "--model", str(tmp_path), "--onnx", "--out", f"{tmp_path}-out"]) == 0
    assert "onnxruntime agrees" in capsys.readouterr().err


def test_export_gives_an_older_model_its_preprocessing_and_overwrites_nothing(release, tmp_path, capsys):
    old = shutil.copytree(release, tmp_path / "old")
    (old / "model/preprocessing.py").unlink()
    command = ["export", "--model", str(old), "--out"]
    assert [main([*command, str(out)]) for out in (tmp_path / "out", tmp_path / "out", old / "out")] == [
        0,
        2,
        2,
    ]
    assert (tmp_path / "out/model/preprocessing.py").read_text() == (
        release / "model/preprocessing.py"
    ).read_text()


def test_released_files_are_as_readable_as_any_new_file(release, tmp_path):
    (tmp_path / "new").touch()
    modes = {file.stat().st_mode for file in release.rglob("*") if file.is_file()}
    assert modes == {(tmp_path / "new").stat().st_mode}


def test_a_class_may_be_named_input(release, files, tmp_path, capsys):
    folder = shutil.copytree(release / "model", tmp_path / "model")
    description = json.loads((folder / "mixmin.json").read_text()) | {"classes": ["input", "input flagged"]}
    (folder / "mixmin.json").write_text(json.dumps(description))
    assert main(["predict", "--model", str(folder), "--threshold", "0", files[0]]) == 0
    header, row = (line.split(",") for line in capsys.readouterr().out.splitlines())
    assert header == ["input_", "input", "input flagged", "input flagged_", "input flagged flagged"]
    assert (row[0], row[3:]) == (files[0], ["yes", "yes"])

"""A table in memory is read as its file would be."""

import io

import datasets
import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

import mixmin
from mixmin import InputError, PrivacyRefusal
from mixmin.config.data import Data, Public
from mixmin.data import cells
from mixmin.data.documents.tokens import public_version
from mixmin.data.images.records import read_images
from mixmin.data.tables.readers import Formats, read_rows
from mixmin.privacy.ledger import Ledger
from tests import tiny


def column(table, name="a"):
    return [row.read(name, cells.text) for row in read_rows(Data(path=table), [], None, Formats())]


@pytest.mark.parametrize("dtype", [object, float, "float32", "Int64", "category", "string", "int64[pyarrow]"])
def test_a_dtype_decides_nothing(dtype):
    assert column(pd.DataFrame({"a": pd.array([7, None, 12], dtype="Int64")}).astype(dtype)) == [
        "7",
        "",
        "12",
    ]


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float32[pyarrow]", "float16"])
def test_a_short_float_is_the_number_that_it_prints(dtype):
    assert column(pd.DataFrame({"a": [0.1, None]}).astype(dtype)) == ["0.1", ""]


def test_one_column_does_not_change_how_another_is_read():
    frame = pd.DataFrame({"a": [2**60 + 1, 2], 0: [0.5, np.nan], "mixed": ["007", 7]})
    assert (column(frame), column(frame, "0")) == ([str(2**60 + 1), "2"], ["0.5", ""])
    assert column(frame.set_index("mixed"), "mixed") == ["007", "7"]


def test_a_dataset_gives_its_selected_rows_with_their_class_names():
    features = datasets.Features({"a": datasets.ClassLabel(names=["cat", "dog"])})
    dataset = datasets.Dataset.from_dict({"a": [0, 1, 1]}, features)
    assert column(dataset.select([2, 0]).with_format("numpy")) == ["dog", "cat"]
    with pytest.raises(InputError, match="transform"):
        column(dataset.with_transform(dict))


def test_an_image_may_be_bytes_an_array_a_pillow_image_or_a_path(tmp_path):
    pixels = np.arange(64, dtype=np.uint8).reshape(8, 8)
    (tmp_path / "a.png").write_bytes(file := tiny.png(pixels))
    frame = pd.DataFrame(
        {"image": pd.Series([file, pixels, Image.open(io.BytesIO(file)), tmp_path / "a.png"])}
    )
    records = read_images(Data(path=frame), (1, 8, 8), tmp_path / "cache", labels=None)
    assert (records.store[records.rows] == pixels).all()


def test_a_cache_knows_a_frame_by_its_contents():
    frame = pd.DataFrame({"text": ["one", "two"]})
    before = public_version(Public(path=frame))
    assert public_version(Public(path=frame.copy())) == before
    frame.loc[0, "text"] = "three"
    assert public_version(Public(path=frame)) != before


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return yaml.safe_load(tiny.write_run(tmp_path, proxies={"steps": 2, "args": {"width": 4}}).read_text())


def test_a_run_from_memory_is_the_run_from_files(settings, tmp_path):
    settings["private"]["path"] = pd.read_parquet("private.parquet")
    settings["public"]["corners"]["path"] = datasets.Dataset(tiny.pq.read_table("public.parquet"))
    settings["finetune"]["sample_rate"] = 1
    release = mixmin.run(settings)
    assert mixmin.finetune.finetune(settings) == release / "model"
    assert mixmin.run(mixmin.load_config("run.yaml", {"finetune.sample_rate": 1})) == release
    assert len(Ledger(tmp_path / "ledger.sqlite").charges("tiny")) == 2
    assert not any(b"DataFrame" in file.read_bytes() for file in release.rglob("*.*"))


def test_the_private_frame_cannot_be_public_too(settings):
    settings["private"]["path"] = settings["public"]["corners"]["path"] = pd.read_parquet("private.parquet")
    with pytest.raises(PrivacyRefusal, match="which is private data"):
        mixmin.run(settings)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"private.path": np.zeros((2, 2))}, "private.path: must be a path, a pandas DataFrame"),
        ({"private.test.path": pd.Series([1])}, "private.test.path: .* not a Series"),
        ({"public.corners": pd.DataFrame()}, 'give the data as {"path": data}'),
    ],
)
def test_what_is_no_table_is_named(settings, overrides, message):
    with pytest.raises(InputError, match=message):
        mixmin.load_config(settings, overrides)

"""Hub ids, with `datasets` itself reading a local folder in the Hub's place."""

import json
import shutil
from itertools import islice

import datasets
import pytest
from PIL import Image

from mixmin.config.data import Data, Public
from mixmin.data.documents import read_documents
from mixmin.data.images.records import read_images
from mixmin.data.labels import LabelReader
from mixmin.errors import InputError
from tests.data.samples import GREY, picture, private_images, private_texts, seeds_of, write, write_pictures


@pytest.fixture
def calls(tmp_path, monkeypatch):
    load, calls = datasets.load_dataset, []

    def load_here(path, *arguments, **options):
        assert path == "someone/set"
        calls.append(options)
        return load(str(tmp_path), *arguments, **options)

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", load_here)
    return calls


def test_text_is_streamed(tmp_path, cache, calls):
    write(tmp_path / "train-0.jsonl", "\n".join(json.dumps({"text": f"Number {at}"}) for at in range(200)))
    write(tmp_path / "train-1.jsonl", "damaged")
    found = read_documents(Data(path="someone/set"), cache)
    assert [document.text for document in islice(found, 2)] == ["Number 0", "Number 1"]
    assert not list(cache.rglob("*.arrow"))
    with pytest.raises(InputError, match="someone/set"):
        list(found)


def test_public_images_have_their_class_names(tmp_path, cache, calls):
    write_pictures(tmp_path / "train", ["cat/a.png", "dog/b.png"])
    spec = Public(path="someone/set")
    records = read_images(spec, GREY, cache, labels=LabelReader(spec, ()))
    assert (seeds_of(records), records.label_names) == ([0, 1], ("cat", "dog"))


def test_private_images_are_never_downloaded_to_a_shared_cache(tmp_path, cache, calls):
    write_pictures(tmp_path / "train", ["cat/a.png", "dog/b.png"])
    records = private_images("someone/set", cache, classes=["dog"])
    assert (seeds_of(records), records.labels.tolist()) == ([0, 1], [[0], [1]])
    assert {call["streaming"] for call in calls} == {True}


@pytest.mark.parametrize("form", ["parquet", "folder"])
def test_what_datasets_saved(tmp_path, cache, form):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    rows = {"image": [Image.fromarray(picture(seed)) for seed in range(3)], "label": [1, 0, -1]}
    dataset = datasets.Dataset.from_dict(rows, features)
    dataset.to_parquet(tmp_path / "a.parquet") if form == "parquet" else dataset.save_to_disk(tmp_path)
    folder = shutil.copytree(tmp_path, cache / "data [2026]")
    records = private_images(folder, cache, classes=["dog"])
    assert (seeds_of(records), records.labels.tolist()) == ([0, 1, 2], [[1], [0], [-1]])


def test_private_columns_are_not_given_guessed_types(tmp_path, cache, calls):
    write(tmp_path / "train.csv", "user,text\n007,Hello\n7,Bye")
    with pytest.raises(InputError, match="guesses the types"):
        private_texts("someone/set", cache, unit="user")


def test_a_loading_script_is_not_run(tmp_path, cache, calls):
    write(tmp_path / f"{tmp_path.name}.py", "raise SystemExit")
    with pytest.raises(InputError, match="loading script are not supported"):
        list(read_documents(Data(path="someone/set"), cache))

"""Which files a path stands for, and that no public set takes in a private one."""

import os

import pytest

from mixmin.config.data import Private, Public
from mixmin.data.apart import file_in_common
from mixmin.errors import InputError, PrivacyRefusal
from mixmin.storage import cached, digest
from tests.data.samples import private_images, private_texts, write, write_pictures

RUN_FILES = [
    *("private/lock", "private/evaluation.csv", "release/privacy.json", "release/model/merges.txt"),
    *("not-private/backbone/pretraining.json", "not-private/backbone/merges.txt"),
]


def shared(private, public):
    return file_in_common(Private(name="test", path=str(private)), Public(path=str(public)))


@pytest.mark.parametrize("name", ["data [2026]", "why?", "all *"])
@pytest.mark.parametrize("pattern", ["", "*", "*/*.txt", "**/*.txt", "[ab]*"])
def test_a_folder_may_have_glob_characters_in_its_name(tmp_path, name, pattern):
    for owner in ("ann", "bob"):
        write(tmp_path / name / owner / "a.txt", "Hello")
    write(tmp_path / "data 2/cat/a.txt", "What the brackets would match")
    path = tmp_path / name / pattern
    assert private_texts(path, unit="owner") == [("Hello", "ann"), ("Hello", "bob")]
    assert shared(path, tmp_path / name / "bob") == str(tmp_path / name / "bob/a.txt")
    assert shared(tmp_path / name / "bob", path) == str(tmp_path / name / "bob/a.txt")
    assert shared(path, tmp_path / "data 2") is None


def test_a_private_file_is_known_under_any_name(tmp_path, monkeypatch):
    file = write(tmp_path / "a.txt", "Hello")
    (tmp_path / "b.txt").hardlink_to(file)
    monkeypatch.chdir(tmp_path)
    assert shared(file, tmp_path / "b.txt") == str(file)
    assert shared("a.txt", file) == "a.txt"
    assert shared("Someone/Set", "someone/set") == "Someone/Set"


def test_a_folder_that_cannot_be_listed_is_not_taken_to_be_apart(tmp_path, monkeypatch):
    file, scandir = write(tmp_path / "cat/a.txt", "Hello"), os.scandir
    (tmp_path / "bob").mkdir()

    def denied(folder):
        if folder == tmp_path / "bob":
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", denied)
    with pytest.raises(PrivacyRefusal, match=r"cannot check.*bob: Permission denied"):
        shared(tmp_path, file)


def test_pretraining_needs_no_private_file(tmp_path):
    assert shared(tmp_path / "elsewhere/*.csv", write(tmp_path / "a.txt", "Hello")) is None


@pytest.mark.parametrize("pattern", ["", "*", "**/*.txt"])
@pytest.mark.parametrize("output", ["run", ".", "ann/run"])
def test_a_run_inside_the_data_is_not_read(tmp_path, output, pattern):
    for owner in ("ann", "cat"):
        write(tmp_path / owner / "a.txt", "Hello")
    for name in RUN_FILES:
        write(tmp_path / output / name, "text\nWritten by a run")
    cached(tmp_path / "cache" / digest(1), lambda folder: write(folder / "merges.txt", "a b"))
    assert private_texts(tmp_path / pattern, unit="owner") == [("Hello", "ann"), ("Hello", "cat")]


def test_units_named_like_the_parts_of_a_run_are_read(tmp_path):
    for owner in ("private/lock", "release/backbone"):
        write(tmp_path / owner / "a.txt", "Hello")
    assert [unit for _, unit in private_texts(tmp_path, unit="owner")] == ["private", "release"]


def test_a_study_is_not_taken_for_its_patient(tmp_path, cache):
    write_pictures(tmp_path, ["Mass/ann/2025/a.png", "Mass/ann/2026/a.png", "Clear/bob/a.png"])
    with pytest.raises(InputError, match="could mean 'ann' or '2025'"):
        private_images(tmp_path, cache, classes=["Mass"], unit="folder")
    records = private_images(tmp_path, cache, classes=["Mass"], unit="owner")
    assert records.ids.tolist() == ["bob", "ann", "ann"]


def test_a_year_is_not_taken_for_its_author(tmp_path):
    write(tmp_path / "ann/2025/a.txt", "Hello")
    with pytest.raises(InputError, match="could mean 'ann' or '2025'"):
        private_texts(tmp_path, unit="folder")

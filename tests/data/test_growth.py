"""Work that must not grow with the product of two sizes, and limits that must be met early. It is counted."""

from unittest.mock import Mock

import pytest
import yaml

from mixmin import load_config
from mixmin.config.data import Public
from mixmin.config.document import MAX_VALUES, parse_yaml
from mixmin.data import apart, cells, labels
from mixmin.data.images.records import read_images
from mixmin.errors import InputError
from mixmin.runs.folder import public_cache
from tests.data.samples import GREY, private_texts, write, write_pictures


def watch(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, watched := Mock(wraps=getattr(owner, name)))
    return watched


@pytest.mark.parametrize("check", [apart.require_public_apart, public_cache])
def test_the_private_folder_is_listed_once_for_all_public_sets(tmp_path, monkeypatch, check):
    private = write(tmp_path / "notes/a.txt", "Hello").parent
    public = {f"set{at}": {"path": write(tmp_path / f"{at}.txt", "Public")} for at in range(20)}
    config = load_config(
        {"task": "causal_lm", "output": tmp_path / "run", "privacy": {"epsilon": 1, "delta": 1e-5}}
        | {"private": {"name": "notes", "path": private}, "public": public, "model": {"name": "gpt2"}}
    )
    listed = watch(monkeypatch, apart, "files_at")
    check(config)
    assert [call.args[0] for call in listed.call_args_list].count(private) == 1


def test_a_list_of_ids_is_folded_once_for_all_rows(tmp_path, monkeypatch):
    table = write(tmp_path / "a.csv", "user,text\n" + "\n".join(f"u{at},Hello {at}" for at in range(200)))
    folded = watch(monkeypatch, cells, "folded")
    found = private_texts(table, unit="user", where={"user": [f"U{at}" for at in range(0, 200, 2)]})
    assert found == [(f"Hello {at}", f"u{at}") for at in range(0, 200, 2)]
    assert 100 <= folded.call_count < 2000


def test_a_config_with_too_many_values_is_refused_before_it_is_composed(monkeypatch):
    composed = watch(monkeypatch, yaml, "compose")
    with pytest.raises(InputError, match="more than 200,000 values"):
        parse_yaml("a: [" + "1," * 3 * MAX_VALUES + "]", "run.yaml")
    composed.assert_not_called()


def test_too_many_labels_are_refused_before_their_matrix_is_built(tmp_path, cache, monkeypatch):
    write_pictures(tmp_path, ["a.png", "b.png", "c.png"])
    table = write(tmp_path / "a.csv", "image,labels\na.png,one\nb.png,two\nc.png,three")
    spec = Public(path=str(table), split_by="labels")
    monkeypatch.setattr(labels, "MAX_SOURCES", 2)
    built = watch(monkeypatch, labels.LabelReader, "matrix")
    with pytest.raises(InputError, match="3 different labels"):
        read_images(spec, GREY, cache, labels=labels.LabelReader(spec, ("one",)))
    built.assert_not_called()

"""Weights come in only by `model.name`, and nothing of where they lay goes out."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import mixmin
from mixmin.pretrain import pretrain
from tests.hub import Hub
from tests.tiny import configure


def backbone_from(config, name, **args):
    model = {"name": str(name), "max_length": 8, "args": args}
    return pretrain(configure(config, model=model, mixture__method="uniform", pretrain__steps=0))


@pytest.fixture
def start(finished, tmp_path):
    """A backbone, with the finetuned model in a folder of it."""
    start = shutil.copytree(finished.parent / "run/release/backbone", tmp_path / "PATHMARKER")
    shutil.copytree(finished.parent / "run/release/model", start / "tuned")
    return start


@pytest.mark.parametrize("args", [{"subfolder": "tuned"}, {"variant": "tuned"}, {"revision": "tuned"}])
def test_arguments_do_not_reach_the_loader(fresh, start, args):
    shutil.copyfile(start / "tuned/model.safetensors", start / "model.tuned.safetensors")
    with pytest.raises(mixmin.InputError, match=f"gpt2 has no setting '{next(iter(args))}'"):
        backbone_from(fresh, start, **args)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("config.json", {"transformers_weights": "tuned/model.safetensors"}),
        ("adapter_config.json", {"base_model_name_or_path": "tuned"}),
        ("model.safetensors.index.json", {"weight_map": {"lm_head.weight": "tuned/model.safetensors"}}),
    ],
)
def test_a_folder_that_points_to_other_weights_is_refused(fresh, start, file, content):
    before = json.loads((start / file).read_text()) if (start / file).exists() else {}
    (start / file).write_text(json.dumps(before | content))
    with pytest.raises(mixmin.InputError, match="brings in other weights"):
        backbone_from(fresh, start)


def test_a_revision_brings_its_own_weights_and_lineage(finished, fresh, tmp_path, monkeypatch):
    hub, release = Hub(tmp_path, monkeypatch), finished.parent / "run/release"
    hub.push("some/model", release / "backbone")
    hub.push("some/model", release / "model", branch="tuned")
    backbone = backbone_from(
        fresh, "some/model", revision="tuned", attn_implementation="eager", attn_pdrop=0.0
    )
    assert (backbone / "lineage.json").read_text() == (release / "model/lineage.json").read_text()
    torch.testing.assert_close(
        *(load_file(one / "model.safetensors") for one in (backbone, release / "model"))
    )
    assert json.loads((backbone / "config.json").read_text())["attn_pdrop"] == 0


def test_an_export_does_not_say_where_its_tokenizer_lay(fresh, start):
    model = json.loads((start / "tokenizer.json").read_text())["model"]
    (start / "vocab.json").write_text(json.dumps(model["vocab"]))
    (start / "merges.txt").write_text("#version: 0.2\n" + "\n".join(map(" ".join, model["merges"])))
    (start / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    (start / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    assert not [
        file.name for file in backbone_from(fresh, start).iterdir() if b"PATHMARKER" in file.read_bytes()
    ]

"""Weights come in only by `model.name`, and only the model's own code goes out."""

import json
import logging
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import mixmin
from mixmin.pretrain import pretrain
from mixmin.privacy.ledger import Ledger
from mixmin.runs.run import open_run
from tests.hub import Hub
from tests.tiny import configure, write_run

OWN = Path(__file__).parents[2] / "docs/examples/own.py"
UNTRAINED = {"mixture__method": "uniform", "pretrain__steps": 0}
NET = """
import os
from torch import nn

HIDDEN = [2 * size for size in (2, 4)]
# Tuned on SECRET
channels = [f"SECRET/{size}" for size in (1, 2)]

def read_patients():
    return os.listdir("SECRET")

class Net(nn.Sequential):
    def __init__(self, num_classes):
        channels = HIDDEN[0]
        super().__init__(nn.Conv2d(1, channels, 8), nn.Flatten(), nn.Linear(channels, num_classes))

if __name__ == "__main__":
    print("SECRET")
"""


@pytest.fixture
def run_file(tmp_path):
    return write_run(tmp_path)


@pytest.mark.parametrize(
    "args",
    [{"checkpoint_path": "other.safetensors"}, {"pretrained_cfg_overlay": {"file": "other.safetensors"}}],
)
def test_arguments_do_not_reach_timms_loader(run_file, monkeypatch, args):
    monkeypatch.chdir(run_file.parent)
    save_file(timm.create_model("test_resnet", num_classes=2).state_dict(), "other.safetensors")
    with pytest.raises(mixmin.InputError, match="argument of timm's loader"):
        pretrain(configure(run_file, model={"name": "test_resnet", "args": args}, **UNTRAINED))


def test_a_timm_name_with_a_tag_is_pinned_and_brings_its_lineage(run_file, tmp_path, monkeypatch):
    network, name = timm.create_model("test_resnet"), "test_resnet.r160_in1k"
    timm.models.save_for_hf(network, tmp_path / "upload", safe_serialization=True)
    origin = {"data_set": "a", "charge": "b", "epsilon": 3, "delta": 1e-6, "unit": "patient"}
    (tmp_path / "upload/lineage.json").write_text(json.dumps({"format": 1, "lineage": [origin]}))
    commit = Hub(tmp_path, monkeypatch).push(f"timm/{name}", tmp_path / "upload")
    for named in (name, f"timm/{name}"):
        config = configure(run_file, model={"name": named, "image_size": 16}, **UNTRAINED)
        backbone = pretrain(config)
        assert json.loads((backbone / "lineage.json").read_text())["lineage"] == [origin]
        assert load_file(backbone / "model.safetensors")["bn1.weight"].equal(network.bn1.weight)
        assert load_file(backbone / "model.safetensors")["conv1.0.weight"].equal(network.conv1[0].weight)
        assert str(tmp_path) not in (backbone / "config.json").read_text()
        with open_run(config) as run:
            assert run.initial.commit == commit


def own_model(run_file, code=NET):
    (run_file.parent / "net.py").write_text(code)
    return {"name": f"{run_file.parent / 'net.py'}:Net", "image_size": 8}


def test_only_the_model_is_shipped_and_the_log_says_so(run_file, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mixmin"), "propagate", True)
    with caplog.at_level(logging.INFO, "mixmin"):
        backbone = pretrain(configure(run_file, model=own_model(run_file), **UNTRAINED))
    assert "SECRET" not in (backbone / "model.py").read_text()
    network = runpy.run_path(str(backbone / "model.py"))["Net"](2)
    network.load_state_dict(load_file(backbone / "model.safetensors"))
    assert "net.py: HIDDEN, Net, nn" in caplog.text


@pytest.mark.parametrize(
    ("code", "why"),
    [
        (NET + "print(read_patients)", "does more than define things"),
        (NET.replace("HIDDEN[0]", "len('/data/ward') - 6"), "gives the model a path"),
        (None, "the script that is running"),
    ],
    ids=["script", "path", "main"],
)
def test_a_script_is_refused_before_any_charge(run_file, monkeypatch, code, why):
    model = own_model(run_file, code or NET)
    if code is None:
        script = type(sys)("__main__")
        script.__file__ = str(run_file.parent / "net.py")
        exec(NET, vars(script))
        monkeypatch.setitem(sys.modules, "__main__", script)
        model["name"] = "__main__:Net"
    with pytest.raises(mixmin.PrivacyRefusal, match=why):
        mixmin.run(configure(run_file, model=model))
    assert not Ledger(run_file.parent / "ledger.sqlite").charges("tiny")
    assert not list(run_file.parent.glob("run/release/**/*.py"))


def test_a_released_model_of_ones_own_starts_a_run_once_its_code_is_named(run_file, tmp_path):
    own = {"name": f"{OWN}:perceptron", "image_size": 8, "args": {"in_chans": 1, "size": 8}}
    first = mixmin.run(configure(run_file, model=own, **UNTRAINED)) / "model"
    start = shutil.copytree(first, tmp_path / "start")
    with (start / "model.py").open("a") as file:
        file.write("RAN = __import__('pathlib').Path(__file__).parent.with_name('ran').touch()\n")

    def second(**model):
        return configure(run_file, model=model, output=tmp_path / "second", seed=1, **UNTRAINED)

    with pytest.raises(mixmin.InputError, match=r"PATH/model\.py:perceptron, with model\.pretrained: true"):
        mixmin.run(second(name=str(start)))
    assert not (tmp_path / "ran").exists()

    release = mixmin.run(second(name=f"{start}/model.py:perceptron", pretrained=True))
    assert json.loads((release / "privacy.json").read_text())["epsilon"] == 2
    torch.testing.assert_close(
        *(load_file(one / "model.safetensors") for one in (first, release / "backbone"))
    )
    for model, has_weights in [({"name": f"{start}/model.py:perceptron"}, True), (own, False)]:
        with open_run(second(**model, pretrained=True)) as run:
            assert run.initial.has_weights == has_weights

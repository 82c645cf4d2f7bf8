"""Weights and texts that came from private data do not pass for public."""

import json
import math
import shutil

import pytest

import mixmin
from mixmin import InputError, PrivacyRefusal
from mixmin.cli import main
from mixmin.finetune import finetune
from mixmin.learn_weights import learn_weights
from mixmin.pretrain import pretrain
from tests.hub import Hub
from tests.text.tiny import write_run
from tests.tiny import configure

FACTORY = """
import safetensors.torch, transformers

def load(*_, **__):
    model = transformers.GPT2LMHeadModel(transformers.AutoConfig.from_pretrained({folder!r}))
    model.load_state_dict(safetensors.torch.load_file({folder!r} + "/model.safetensors"), strict=False)
    return model
"""


@pytest.fixture
def config(tmp_path):
    return write_run(
        tmp_path, finetune={"steps": 2, "sample_rate": 1}, pretrain={"steps": 2, "batch_size": 8}
    )


def trained(config, epsilon):
    changes = {"output": config.parent / "first", "privacy__epsilon": epsilon, "mixture__method": "uniform"}
    return mixmin.run(configure(config, **changes)) / "model"


def saved_by_another_tool(model, folder):
    ours = shutil.ignore_patterns("mixmin.json", "lineage.json", "privacy.json")
    return shutil.copytree(model, folder, ignore=ours)


def stated(release):
    return json.loads((release / "privacy.json").read_text())


def test_weights_that_the_ledger_knows_were_not_private_are_refused(config, tmp_path, monkeypatch):
    folder = saved_by_another_tool(trained(config, math.inf), tmp_path / "saved")
    Hub(tmp_path, monkeypatch).push("some/model", folder)
    (tmp_path / "own.py").write_text(FACTORY.format(folder=str(folder)))
    factory = {"name": f"{tmp_path / 'own.py'}:load", "vocab_size": 400}
    for model in ({"name": str(folder)}, {"name": "some/model"}, factory):
        with pytest.raises(PrivacyRefusal, match="without privacy"):
            mixmin.run(configure(config, model=model | {"max_length": 16}))
    assert not (tmp_path / "run/release").exists()


def test_known_weights_are_counted_although_pretraining_has_no_ledger(config, tmp_path):
    model = {"name": str(saved_by_another_tool(trained(config, 1), tmp_path / "saved")), "max_length": 16}
    learn_weights(configure(config, model=model))
    shutil.copytree(tmp_path / "run/release", tmp_path / "away/release")
    away = {
        "output": tmp_path / "away",
        "privacy__ledger": tmp_path / "none",
        "private__path": tmp_path / "none",
    }
    shutil.copytree(pretrain(configure(config, model=model, **away)), tmp_path / "run/release/backbone")
    assert stated(finetune(configure(config, model=model)).parent)["epsilon"] == 2


def with_texts_of(model, config):
    texts = config.parent / "texts.jsonl"
    assert (
        main(["generate", "--model", str(model), "--out", str(texts), "--num", "40", "--max-tokens", "20"])
        == 0
    )
    return configure(config, public__written={"path": texts})


def test_the_texts_of_a_model_without_privacy_are_refused(config):
    with pytest.raises(PrivacyRefusal, match=r"public\.written: .* without privacy"):
        mixmin.run(with_texts_of(trained(config, math.inf), config))


def test_the_texts_of_a_private_model_are_counted_and_need_their_lineage(config, tmp_path):
    second, lineage = with_texts_of(trained(config, 1), config), tmp_path / "texts.jsonl.lineage.json"
    whole = lineage.read_text()
    lineage.unlink()
    with pytest.raises(PrivacyRefusal, match="nothing says what data"):
        mixmin.run(second)
    lineage.write_text(whole.replace('"epsilon": 1', '"epsilon": 0.1, "was": 1'))
    with pytest.raises(InputError, match="damaged"):
        mixmin.run(second)
    lineage.write_text(whole)
    statement = stated(mixmin.run(second))
    assert (statement["epsilon"], statement["starts_from"][0]["same_data"]) == (2, True)

"""The configs at the published scale, on miniature copies of their data and with a miniature model."""

import pytest
import yaml

import mixmin
from experiments.harness.results import CONFIGS
from mixmin.storage import read_json
from tests.experiments import miniatures

SHORT = {"pretrain": {"steps": 2, "batch_size": 4}, "finetune": {"steps": 1, "sample_rate": 1}}
SMALL_IMAGES = {
    "model": {"name": "resnet9", "image_size": 8, "args": {"width": 4}},
    "proxies": {"kind": "network", "steps": 2, "args": {"width": 4}},
}
SMALL_TEXT = {
    "name": "gpt2",
    "args": {"n_embd": 8, "n_layer": 1, "n_head": 1},
    "vocab_size": 260,
    "max_length": 16,
}


def shrunk(name, folder, sections):
    """The config as it is shipped, two folders below its data."""
    settings = yaml.safe_load((CONFIGS / f"{name}.yaml").read_text())
    settings["private"]["num_units"] = 30
    path = folder / "experiments/configs" / f"{name}.yaml"
    path.parent.mkdir(parents=True)
    path.write_text(yaml.safe_dump(settings | SHORT | sections))
    return path


def learned_weights(path):
    release = mixmin.run(mixmin.load_config(path, {"privacy.insecure_seed": 0}))
    assert (release / "model").is_dir()
    return read_json(release / "weights.json")["weights"]


@pytest.mark.parametrize("name", ["nih_chexpert", "nih_mimic_cxr", "nih_published"])
def test_xray_layouts(tmp_path, name):
    miniatures.write_nih(tmp_path / "data/ChestXray-NIHCC")
    miniatures.write_chexpert(tmp_path / "data/CheXpert-v1.0-small")
    miniatures.write_mimic_cxr(tmp_path / "data/mimic-cxr-jpg")
    weights = learned_weights(shrunk(name, tmp_path, SMALL_IMAGES))
    assert [len(row) for row in weights.values()] == [14] * (1 if name == "nih_published" else 14)


def test_enron_with_the_common_pile(tmp_path):
    miniatures.write_maildir(tmp_path / "data/maildir")
    shipped = yaml.safe_load((CONFIGS / "enron_common_pile.yaml").read_text())["public"]
    public = {name: shipped[name] | {"path": str(tmp_path / f"{name}.jsonl")} for name in list(shipped)[:3]}
    for seed, name in enumerate(public):
        miniatures.write_texts(tmp_path / f"{name}.jsonl", seed)
    path = shrunk("enron_common_pile", tmp_path, {"public": public, "model": SMALL_TEXT})
    assert list(learned_weights(path)["all"]) == list(public)

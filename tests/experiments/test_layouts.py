"""The configs at the published scale, on miniature copies of their data and with a miniature model."""

import json

import pytest
import yaml

from experiments.harness.results import CONFIGS
from experiments.studies import baselines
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


def run_baselines(path, folder, *methods):
    options = ["--quick", "--config", str(path), "--work", str(folder / "work"), "--methods", *methods]
    baselines.main(options)
    results = folder / "runs" / path.stem / "baselines"
    return json.loads(results.with_suffix(".json").read_text())["rows"], results.with_suffix(
        ".md"
    ).read_text()


@pytest.mark.parametrize("name", ["nih_chexpert", "nih_mimic_cxr", "nih_published"])
def test_xray_layouts(tmp_path, name):
    miniatures.write_nih(tmp_path / "data/ChestXray-NIHCC")
    miniatures.write_chexpert(tmp_path / "data/CheXpert-v1.0-small")
    miniatures.write_mimic_cxr(tmp_path / "data/mimic-cxr-jpg")
    path = shrunk(name, tmp_path, SMALL_IMAGES)
    rows, tables = run_baselines(path, tmp_path, "published", "subspace")
    scopes = ["all"] if name == "nih_published" else ["all", "Atelectasis"]
    # Gradient Subspace Distance has nothing to choose from where all sources share their images.
    assert [(row["scope"], row["method"]) for row in rows] == [
        (scope, method) for scope in scopes for method in ("uniform", "published")
    ]
    assert f"| uniform | {rows[-2]['score']:.3f} |" in tables
    assert ("| Hernia |" in tables) == (name != "nih_published")


def test_enron_with_the_common_pile(tmp_path):
    miniatures.write_maildir(tmp_path / "data/maildir")
    shipped = yaml.safe_load((CONFIGS / "enron_common_pile.yaml").read_text())["public"]
    public = {name: shipped[name] | {"path": str(tmp_path / f"{name}.jsonl")} for name in list(shipped)[:3]}
    for seed, name in enumerate(public):
        miniatures.write_texts(tmp_path / f"{name}.jsonl", seed)
    path = shrunk("enron_common_pile", tmp_path, {"public": public, "model": SMALL_TEXT})
    rows, _ = run_baselines(path, tmp_path, "search", "learned_sequential", "namesake", "subspace")
    assert [row["method"] for row in rows] == ["uniform", "search", "learned_sequential"]
    assert all(10 < row["score"] < 1000 for row in rows)

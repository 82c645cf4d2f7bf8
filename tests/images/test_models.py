"""Each family and method through the real stages, and the export without mixmin."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import mixmin
from mixmin.cli import main
from mixmin.evaluate import evaluate
from mixmin.models.families import load_classifier
from tests.tiny import configure, pictures, write_run

pytestmark = pytest.mark.slow

OWN = Path(__file__).parents[2] / "docs/examples/own.py"
QUICK = {
    "mixture__method": "uniform",
    "finetune__sample_rate": 1,
    "finetune__steps": 2,
    "private__num_units": 20,
}


@pytest.fixture
def run_file(tmp_path):
    return write_run(tmp_path)


@pytest.fixture
def few(run_file):
    table = pq.read_table(run_file.parent / "private.parquet")
    pq.write_table(table[:20], run_file.parent / "private.parquet")
    return run_file


def follow_the_card(release, monkeypatch):
    monkeypatch.chdir(release)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (release / "README.md").read_text(), re.DOTALL)[1], names)
    return names


def picture():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8))


def our_logits(release):
    model = load_classifier(release / "model")
    resized = picture().resize(model.form.shape[:0:-1], Image.Resampling.BICUBIC)
    return model(torch.tensor(np.asarray(resized)).permute(2, 0, 1)[None])


@pytest.mark.parametrize(
    ("model", "method"),
    [
        ({"name": "test_resnet", "image_size": 16}, "full"),
        ({"name": "test_resnet", "image_size": 16, "args": {"norm_layer": "groupnorm1"}}, "head"),
        ({"name": "test_vit", "image_size": 32}, "lora"),
        ({"name": "test_resnet", "image_size": 16, "readout": "stages"}, "head"),
        ({"name": "test_vit", "image_size": 32, "readout": "stages"}, "lora"),
    ],
)
def test_a_timm_model_loads_in_timm_alone_and_keeps_its_buffers(few, monkeypatch, model, method):
    release = mixmin.run(configure(few, model=model, finetune__method=method, **QUICK))
    alone = follow_the_card(release, monkeypatch)
    torch.testing.assert_close(
        alone["model"](alone["transform"](picture())[None]), our_logits(release), atol=1e-4, rtol=1e-4
    )
    before, after = (load_classifier(release / name).network.state_dict() for name in ("backbone", "model"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert not changed & dict(alone["model"].named_buffers()).keys()
    assert len(changed) == 2 if method == "head" else len(changed) > 10


@pytest.mark.parametrize("readout", ["last", "stages"])
def test_a_transformers_model_loads_with_from_pretrained(few, monkeypatch, readout):
    from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

    base = few.parent / "PATHMARKER"
    Dinov2Model(
        Dinov2Config(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, patch_size=4, image_size=8)
    ).save_pretrained(base)
    BitImageProcessor().save_pretrained(base)
    release = mixmin.run(
        configure(
            few,
            model={"name": str(base), "image_size": 16, "readout": readout},
            finetune__method="full",
            finetune__head_clip_share=0.5,
            **QUICK,
        )
    )
    alone = follow_the_card(release, monkeypatch)
    torch.testing.assert_close(alone["logits"](picture())[None], our_logits(release), atol=1e-3, rtol=1e-3)
    assert readout == "stages" or alone["model"].config.id2label == {0: "alpha", 1: "beta"}
    assert not any(b"PATHMARKER" in file.read_bytes() for file in release.rglob("*") if file.is_file())


def test_a_users_own_model_and_proxy_learn_the_task(run_file, monkeypatch, capsys):
    model = {"name": f"{OWN}:perceptron", "image_size": 8, "args": {"in_chans": 1, "size": 8}}
    config = configure(
        run_file,
        model=model,
        proxies={"kind": f"{OWN}:ClassMeans"},
        pretrain__steps=100,
        privacy__insecure_seed=0,
    )
    release = mixmin.run(config)
    assert evaluate(config)["macro_auroc"] > 0.95
    assert follow_the_card(release, monkeypatch)["model"](torch.zeros(1, 1, 8, 8)).shape == (1, 2)
    # The shipped file is code, and only a config may have code run.
    assert main(["predict", "--model", str(release / "model"), str(run_file.parent / "public.parquet")]) == 2
    assert "model.py" in capsys.readouterr().err


MIXERS = """
import numpy as np
from torch import nn

def model(num_classes):
    mixing = nn.BatchNorm2d(4, track_running_stats=False)
    return nn.Sequential(nn.Conv2d(1, 4, 3), mixing, nn.Flatten(), nn.Linear(144, num_classes))

class Proxy:
    def __init__(self, num_labels): pass
    def fit(self, inputs, labels): pass
    def state_dict(self): return {}
    def load_state_dict(self, state): pass
    def scores(self, batch):
        corner = batch[:, 0, :4, :4].mean(axis=(1, 2))
        return np.tile((corner - corner.mean())[:, None], 4)
"""


@pytest.mark.parametrize(
    ("section", "key", "factory", "named"),
    [("model", "name", "model", "BatchNorm2d"), ("proxies", "kind", "Proxy", "in a batch")],
)
def test_code_that_mixes_records_is_refused_before_any_charge(run_file, capsys, section, key, factory, named):
    (run_file.parent / "mixers.py").write_text(MIXERS)
    keys = {key: f"{run_file.parent / 'mixers.py'}:{factory}"} | (
        {"image_size": 8} if section == "model" else {}
    )
    with pytest.raises(mixmin.PrivacyRefusal, match=named):
        mixmin.run(configure(run_file, **{section: keys}))
    main(["budget", "--config", str(run_file)])
    assert "nothing has been released" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("task", "classes", "split_by", "outputs"),
    [
        ("binary", ["north"], "labels", ["north"]),
        ("multiclass", ["north", "other"], "labels", ["north", "other"]),
        ("multiclass", ["north", "other"], "site", ["all"]),
    ],
)
def test_binary_and_multiclass_tasks_are_learned(run_file, task, classes, split_by, outputs):
    for name, seed in (("public", 0), ("private", 1)):
        table = pictures(400, seed)
        labels = ["north" if "north" in lit else "other" for lit in table["labels"]]
        if name == "public" and split_by == "site":
            # The second site has its labels the wrong way round.
            labels[200:] = [{"north": "other", "other": "north"}[label] for label in labels[200:]]
        columns = {"labels": labels, "site": ["good"] * 200 + ["bad"] * 200, "patient": range(400)}
        pq.write_table(pa.table(table | columns), run_file.parent / f"{name}.parquet")
    own = {
        "model": {"name": f"{OWN}:perceptron", "image_size": 8, "args": {"in_chans": 1, "size": 8}},
        "proxies": {"kind": "probe"} if task == "binary" else {"kind": f"{OWN}:ClassMeans"},
    }
    config = configure(
        run_file,
        task=task,
        private__classes=classes,
        public__corners__split_by=split_by,
        pretrain__steps=100,
        finetune__class_weights="public",
        privacy__insecure_seed=0,
        **own,
    )
    weights = json.loads((mixmin.run(config) / "weights.json").read_text())["weights"]
    assert list(weights) == outputs
    assert max(weights[outputs[0]], key=weights[outputs[0]].get) == (
        "corners/north" if split_by == "labels" else "corners/good"
    )
    assert evaluate(config)["macro_auroc"] > 0.95


def test_volumes_train_with_augmentation_in_bf16(few):
    def volume(seed):
        np.save(file := io.BytesIO(), np.random.default_rng(seed).integers(0, 255, (5, 6, 7), dtype=np.uint8))
        return file.getvalue()

    for name in ("public", "private"):
        seeds = range(10) if name == "public" else range(10, 20)
        table = {"image": list(map(volume, seeds)), "labels": ["alpha", "beta"] * 5, "patient": range(10)}
        pq.write_table(pa.table(table), few.parent / f"{name}.parquet")
    finetune = {
        "method": "full",
        "steps": 2,
        "sample_rate": 1,
        "augmentation": "jitter_flip",
        "augmentations": 2,
    }
    model = {"name": "resnet9_3d", "image_size": 4, "args": {"width": 4}}
    release = mixmin.run(
        configure(
            few,
            model=model,
            finetune=finetune,
            mixture__method="natural",
            compute__precision="bf16",
            private__num_units=10,
        )
    )
    assert load_classifier(release / "model")(torch.zeros(1, 1, 4, 4, 4)).isfinite().all()


def test_proxies_are_reused_by_a_later_run(run_file, monkeypatch):
    from mixmin.learn_weights import learn_weights
    from proxies.calibration import CalibratedProxy

    learn_weights(run_file)
    monkeypatch.delattr(CalibratedProxy, "fit")
    assert (
        learn_weights(configure(run_file, output=run_file.parent / "second", privacy__epsilon=2))["alpha"][
            "corners/north"
        ]
        > 0.5
    )

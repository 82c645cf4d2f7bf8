"""A module that has no file, as from a notebook's cell."""

import json
import math
import runpy

import pandas as pd
import pytest
import torch
import yaml
from safetensors.torch import load_model

import mixmin
from mixmin import InputError, PrivacyRefusal
from mixmin.config.names import identity
from mixmin.models.families import load_classifier
from tests import tiny
from tests.own_loop import small_text
from tests.text import tiny as tiny_text

CELL = """
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.scale = torch.nn.Conv2d(1, 4, 4, 4), torch.nn.Linear(16, 2), 1

    def forward(self, images):
        return self.head(self.body(images).relu().flatten(1) * self.scale)
"""


def net(cell=CELL, seed=0):
    names = {"torch": torch, "__name__": "__main__"}
    exec(cell, names)
    torch.manual_seed(seed)
    return names["Net"]()


def read(path):
    return json.loads(path.read_text())


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quick = {"proxies": {"steps": 2, "args": {"width": 4}}, "finetune": {"steps": 4, "sample_rate": 1}}
    return yaml.safe_load(tiny.write_run(tmp_path, **quick).read_text())


def with_model(settings, model, **overrides):
    return mixmin.load_config(settings | {"model": model}, {"model.image_size": 8} | overrides)


def test_a_run_trains_a_copy_whose_weights_then_bring_their_lineage(settings):
    release = mixmin.run(with_model(settings, module := net()))
    torch.testing.assert_close(module.state_dict(), net().state_dict())
    assert "taken as public" in read(release / "privacy.json")["not_covered"][-1]
    assert not (release / "model" / "model.py").exists()
    assert mixmin.evaluate.evaluate(with_model(settings, net()))["macro_auroc"] > 0.6
    with pytest.raises(InputError, match="a Net in memory"):
        load_classifier(release / "model")
    with pytest.raises(PrivacyRefusal, match=r"changed: model\.name"):
        mixmin.run(with_model(settings, net(seed=1)))

    load_model(module, release / "model" / "model.safetensors")
    module.head = torch.nn.Linear(16, 2)
    again = mixmin.run(with_model(settings, module, output="again", **{"mixture.method": "uniform"}))
    assert read(again / "privacy.json")["epsilon"] == 2


def test_a_module_from_a_loop_without_privacy_is_refused(settings):
    module, data = net(), {"x": torch.randn(4, 1, 8, 8)}
    budget = {"epsilon": math.inf, "delta": 1e-5, "steps": 1, "sample_rate": 1, "name": "other"}
    for _ in mixmin.DPSGD(module, lambda model, batch: model(batch["x"])[:, 0], data, **budget):
        torch.optim.SGD(module.parameters(), 0.1).step()
    with pytest.raises(PrivacyRefusal, match="without privacy"):
        mixmin.run(with_model(settings, module))


def test_a_module_is_known_by_its_weights_settings_and_code(settings):
    scaled = net()
    scaled.scale = 2
    same = [net(), net("\n\n# Moved down.\n" + CELL), net().eval()]
    others = [net(seed=1), scaled, net(CELL.replace("relu", "tanh")), net().requires_grad_(False)]
    names = [identity(with_model(settings, module).model.name) for module in (*same, *others)]
    assert (len(set(names[:3])), len(set(names))) == (1, 5)


def test_a_table_takes_a_module_with_lazy_layers(tmp_path):
    def network():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.LazyLinear(4), torch.nn.Tanh(), torch.nn.Linear(4, 1))

    rows = pd.DataFrame({"age": range(200), "label": ["old" if age > 90 else "young" for age in range(200)]})
    config = {
        "task": "binary",
        "modality": "table",
        "output": tmp_path / "run",
        "private": {"name": "ages", "path": rows[::2], "columns": ["age"], "classes": ["old"]},
        "public": {"other": {"path": rows[1::2]}},
        "privacy": {"epsilon": 1, "delta": 1e-5},
        "model": network(),
        "mixture": {"method": "uniform"},
        "pretrain": {"steps": 50, "learning_rate": 0.05},
        "finetune": {"steps": 1, "sample_rate": 1, "learning_rate": 0.001},
    }
    folder = mixmin.run(config) / "model"
    loaded = runpy.run_path(folder / "table.py")["load"](folder, network())
    young, old = loaded.predict([{"age": 10}, {"age": 190}])
    assert young < [0.5] < old
    assert "Sequential(...)" in (folder.parent / "README.md").read_text()


def test_a_language_model_comes_with_its_tokenizer(tmp_path):
    tokenizer = small_text.tokenizer()
    tokenizer.eos_token = "<pad>"
    model = {"name": (small_text.language_model(), tokenizer), "max_length": 16}
    overrides = {"model": model, "mixture.method": "uniform", "finetune.sample_rate": 1, "finetune.steps": 1}
    release = mixmin.run(mixmin.load_config(tiny_text.write_run(tmp_path), overrides))
    assert {"config.json", "tokenizer.json"} < {file.name for file in (release / "model").iterdir()}
    assert "as it was in memory" in (release / "README.md").read_text()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"name": torch.nn.Linear}, "model.name: .* not the class Linear itself"),
        ({"name": net}, "model.name: .* not a function"),
        ({"name": net(), "args": {"width": 4}}, "built already"),
    ],
)
def test_what_is_no_module_is_named(settings, model, message):
    with pytest.raises(InputError, match=message):
        with_model(settings, model)

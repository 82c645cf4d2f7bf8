"""The examples run as they are, and docs/python.md lists what is public."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch

import mixmin
from mixmin.privacy.keys import SecretKey
from tests.own_loop import small_text

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def _seeded_and_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(SecretKey, "generate", lambda: SecretKey.insecure(0))
    torch.manual_seed(0)


def test_the_loop():
    found = runpy.run_path(f"{ROOT}/examples/loop.py")
    assert found["statement"]["epsilon"] == 1
    assert found["accuracy"] > 0.78  # The best possible is 5/6.


def test_the_manual_shows_the_loop_as_it_is():
    shown = re.search(r"```python\n(training = .*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    assert shown[1] in (ROOT / "examples/loop.py").read_text()


def test_the_trainer(tmp_path, monkeypatch):
    small_text.classifier().save_pretrained("start")
    small_text.tokenizer().save_pretrained("start")
    reviews = small_text.texts().select_columns(["text", "label"])
    reviews.add_column("user", [f"user {row % 21}" for row in range(24)]).to_parquet("reviews.parquet")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("sys.argv", ["trainer.py", "start", "reviews.parquet", "model"])
    runpy.run_path(f"{ROOT}/examples/trainer.py")
    stated = json.loads(Path("model/privacy.json").read_text())
    assert (stated["epsilon"], stated["unit"], stated["mechanisms"][-1]["steps"]) == (3, "user", 30)


def test_the_notebook():
    names = {"__name__": "__main__"}
    for cell in json.loads((ROOT / "examples/pipeline.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert names["weights"]["all"]["upright"] > 0.6
    assert names["evaluation"]["macro_auroc"] > 0.9


def test_the_manual_lists_the_public_names():
    table = (ROOT / "docs/python.md").read_text().partition("## What is public")[2].partition("\n## ")[0]
    listed = re.findall(r"`mixmin\.([\w.]+)", "".join(re.findall(r"^\|[^|]*", table, re.MULTILINE)))
    assert sorted(listed) == sorted([*mixmin.__all__, *(f"{name}.{name}" for name in mixmin._STAGES)])
    assert all(callable(getattr(getattr(mixmin, name), name)) for name in mixmin._STAGES)

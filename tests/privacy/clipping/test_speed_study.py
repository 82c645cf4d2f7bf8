"""The benchmark runs, and the page shows its results."""

import json

import pytest

from experiments.benchmarks import speed, speed_tables

pytestmark = pytest.mark.slow


def test_the_quick_size_measures_every_method_and_keeps_earlier_cases(tmp_path, capsys):
    for cases in ["resnet50", "gpt2_lora"], ["checkpointed_vit"]:
        speed.main(["--quick", "--device", "cpu", "--out", str(tmp_path), "--cases", *cases])
    cases = json.loads((tmp_path / "speed.json").read_text())["cases"]
    assert list(cases) == ["checkpointed_vit", "resnet50", "gpt2_lora"]
    assert all(speed_tables.ratio(case, "call") > 0 for case in cases.values())
    assert [len(figures["step"]) for figures in cases["resnet50"].values()] == [1, 1, 1, 1]
    assert "geometric mean" in capsys.readouterr().out


def test_the_page_shows_the_stored_results():
    assert speed_tables.tables(speed_tables.stored()) in speed_tables.DOCS.read_text(encoding="utf-8")

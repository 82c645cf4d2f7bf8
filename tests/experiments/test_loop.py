"""The benchmark of a whole loop, at its quick size."""

import json

import numpy as np

from experiments.benchmarks import loop


def test_each_method_trains_and_the_faster_mode_goes_on(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(loop, "get_noise_multiplier", lambda **_: 2.0)  # It takes ten seconds.
    pixels = np.random.default_rng(0).integers(256, size=(100, 28, 28), dtype=np.uint8)
    monkeypatch.setattr(loop, "read_fashion", lambda *_: (pixels, np.arange(100) % 10))
    loop.main(["--quick", "--cases", "cnn", "--seeds", "2", "--out", str(tmp_path)])
    case = json.loads((tmp_path / "loop.json").read_text())["cases"]["cnn"]
    faster = min(case["rows"][1:3], key=lambda row: row["seconds"])["method"]
    assert [row["method"] for row in case["rows"]] == ["mixmin", "hooks", "ghost", "mixmin", faster]
    assert "| small CNN | 2 × 50 |" in capsys.readouterr().out

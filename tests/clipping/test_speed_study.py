"""The benchmark runs, and the page shows its results."""

import json

from experiments.benchmarks import speed, speed_tables
from experiments.harness.results import RESULTS


def test_the_quick_size_measures_every_method(tmp_path, capsys):
    speed.main(["--quick", "--out", str(tmp_path)])
    results = json.loads((tmp_path / "speed.json").read_text())
    for name, case in results["cases"].items():
        measured = {method for method, figures in case.items() if figures.get("seconds", 0) > 0}
        assert measured >= {"plain", "ours", "opacus_hooks"}
        assert ("opacus_ghost" in measured) != name.startswith("gpt2")
    assert len(results["growth"]["peak_mib"]) == 3
    assert "read from disk" in capsys.readouterr().out


def test_the_page_shows_the_stored_results():
    results = json.loads((RESULTS / "speed.json").read_text(encoding="utf-8"))
    assert speed_tables.tables(results) in speed_tables.DOCS.read_text(encoding="utf-8")

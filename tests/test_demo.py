"""`make demo` runs the demo itself."""

import json

import pyarrow.parquet as pq
import pytest

from mixmin import load_config
from mixmin.cli import main
from mixmin.demo.digits import write_digits

pytestmark = pytest.mark.slow


def test_no_source_is_a_target_and_no_image_is_on_both_sides(tmp_path):
    config = load_config(write_digits(tmp_path))
    public, private = (
        pq.read_table(tmp_path / f"{name}.parquet").to_pydict() for name in ("public", "private")
    )
    assert not set(public["labels"]) & set(config.private.classes)
    assert not set(public["image"]) & set(private["image"])


def test_the_demo_deletes_nothing_of_anyone_elses(tmp_path):
    (tmp_path / "learned").write_text("mine")
    assert main(["demo", "--output", str(tmp_path)]) == 2
    assert (tmp_path / "learned").exists()


def test_the_table_demo_finds_out_the_hospitals_that_mislead(tmp_path, capsys):
    assert not main(["demo", "--data", "table", "--output", str(tmp_path)])
    weights = json.loads((tmp_path / "learned/release/weights.json").read_text())["weights"]["septic"]
    assert weights["hospital/east"] + weights["hospital/west"] < 0.2
    assert "report.html" in capsys.readouterr().out

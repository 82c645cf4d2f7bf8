"""The audits run on a table, and their attacks work there once the noise is taken away."""

import json

import pytest

from audit.cli import main
from tests.tables.wards import COLUMNS, write_run


@pytest.mark.parametrize(
    ("game", "options"),
    [
        ("weights", ["--runs", "30", "--each-step"]),
        ("finetune", ["--gradient-canaries", "1000", "--input-canaries", "100"]),
    ],
)
def test_an_audit_finds_no_violation(tmp_path, game, options):
    # No public set has the pulse, so finetuning buys its range.
    public = {"other": {"path": "public.parquet", "split_by": "site", "columns": COLUMNS[::2]}}
    privacy = {"epsilon": 1, "delta": 1e-5, "insecure_seed": 0}
    private = {"columns": COLUMNS[:3], "labels": "days", "classes": []}
    settings = {"task": "regression", "private": private, "public": public, "privacy": privacy}
    config = write_run(tmp_path, count=800, finetune={"steps": 20, "sample_rate": 1}, **settings)
    assert not main([game, "--config", str(config), "--background", "100", *options])
    found = json.loads((tmp_path / "run" / "private" / "audits" / f"{game}.json").read_text())
    assert found["verdict"] == "pass"
    assert any(row["control_is_caught"] for row in found["rows"])

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from experiments.studies import advice, input_shift
from tests.experiments import miniatures


def test_input_shift_finds_the_hospital(tmp_path, monkeypatch):
    miniatures.write_xrays(tmp_path)
    for name in ("nih_private", "nih_public"):
        table = pq.read_table(tmp_path / f"{name}.parquet")
        views = pa.array(["AP", "PA"] * (len(table) // 2))
        pq.write_table(table.append_column("view", views), tmp_path / f"{name}.parquet")
    monkeypatch.setattr(input_shift, "_KERMANY_PATIENTS", {"private": 25, "public": 15})
    input_shift.main(["--quick", *(f"--{option}={tmp_path}" for option in ("xrays", "work", "out"))])
    rows = json.loads((tmp_path / "input_shift.json").read_text())["rows"]
    assert [row["true_shares"] for row in rows] == [[0.5, 0.5, 0], [0, 1]]
    assert rows[0]["labels_and_inputs"]["shares"][2] < rows[0]["labels"]["shares"][2]


def test_advice_is_held_against_the_studied_choices(tmp_path):
    miniatures.write_fashion(tmp_path)
    scores = {
        ("uniform", 0.0): 0.6,
        ("parallel", 0.2): 0.7,
        ("sequential", 0.05): 0.75,
        ("sequential", 0.5): 0.8,
    }
    rows = [
        {
            "data": "any",
            "units": units,
            "outputs": 1,
            "sources": 14,
            "composition": composition,
            "share": share,
        }
        | {"score": score, "by_seed": [score, score]}
        for units in (10, 5000)
        for (composition, share), score in scores.items()
    ]
    (tmp_path / "studied.json").write_text(json.dumps({"rows": rows}))
    advice.main(
        [
            "--quick",
            f"--composition={tmp_path / 'studied.json'}",
            f"--fashion={tmp_path}",
            f"--out={tmp_path}",
        ]
    )
    results = json.loads((tmp_path / "advice.json").read_text())
    few, many = results["composition"]
    assert (few["nearest_studied"], many["nearest_studied"]) == (["uniform", 0], ["sequential", 0.05])
    assert many["over_best"]["value"] == pytest.approx(-0.05)
    assert results["progress"][0]["units"] == 100

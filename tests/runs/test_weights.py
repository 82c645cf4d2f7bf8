"""Users' own scores, and the cap on repeats."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mixmin
from mixmin.learn_weights import learn_weights
from mixmin.pretrain import pretrain
from mixmin.runs.run import open_run
from tests.tiny import CORNERS, MEANING, configure, pictures


def write_scores(path, best_for):
    columns = [f"{output}|corners/{corner}" for output in MEANING for corner in CORNERS]
    rows = [
        [unit, *("-1" if name.endswith(best) else "-4" for name in columns)]
        for unit, best in best_for.items()
    ]
    path.write_text("\n".join(",".join(row) for row in [["patient", *columns], *rows]))
    return path


@pytest.mark.in_parallel
def test_scores_are_split_and_charged_as_usual(fresh, charges):
    with open_run(fresh) as run:
        own = set(run.partition(run.private_data.records, "weights").ids)
    units = [f"patient-{number}" for number in range(300)]
    scores = write_scores(
        fresh.parent / "scores.csv", {unit: "east" if unit in own else "west" for unit in units}
    )
    assert learn_weights(fresh, scores=scores)["alpha"]["corners/east"] > 0.5
    mixmin.run(fresh)
    assert [charge.stage for charge in charges()] == ["learn_weights", "finetune"]


def test_scores_need_neither_the_private_files_nor_the_public_ones(fresh):
    for name in ("private.parquet", "public.parquet"):
        (fresh.parent / name).unlink()
    scores = write_scores(fresh.parent / "scores.csv", dict.fromkeys(map(str, range(900)), "east"))
    assert learn_weights(fresh, scores=scores)["beta"]["corners/east"] > 0.5


def test_the_cap_bounds_repeats_and_changes_for_free(fresh, charges):
    pq.write_table(
        pa.table(pictures(2000, seed=5) | {"labels": ["a", "b"] * 1000}), fresh.parent / "large.parquet"
    )
    large = {"path": fresh.parent / "large.parquet", "split_by": "labels"}

    def share_of_the_small_set(stage, repeats):
        stage(configure(fresh, public__large=large, proxies__steps=20, mixture__max_repeats=repeats))
        weights = json.loads((fresh.parent / "run/release/weights.json").read_text())["weights"]
        return np.mean([sum(row[f"corners/{corner}"] for corner in CORNERS) for row in weights.values()])

    # Pretraining draws 48 records, and the small set has 200.
    assert share_of_the_small_set(learn_weights, 0.03) == pytest.approx(0.03 * 200 / 48, abs=1e-5)
    assert share_of_the_small_set(pretrain, 0.06) == pytest.approx(0.06 * 200 / 48, abs=1e-5)
    assert len(charges()) == 1


def test_scores_under_other_ids_are_refused_before_the_charge(fresh, charges):
    scores = write_scores(fresh.parent / "scores.csv", dict.fromkeys(map(str, range(300)), "east"))
    with pytest.raises(mixmin.InputError, match="spell ids alike"):
        learn_weights(fresh, scores=scores)
    assert charges() == []

"""Regression, on images whose label is their brightness."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

import mixmin
from mixmin import InputError
from mixmin.cli import main
from mixmin.evaluate import evaluate
from mixmin.evaluation.measure import Scored
from mixmin.evaluation.regression import Errors
from mixmin.report import report
from tests.tiny import configure, png, write_run


def write_images(path, count, seed, sign=1):
    rng = np.random.default_rng(seed)
    light = rng.uniform(0, 160, count)
    images = [png(level + rng.integers(0, 90, (8, 8))) for level in light]
    ages = [None if row % 20 == 0 else 500 + sign * (level - 80) for row, level in enumerate(light)]
    pq.write_table(pa.table({"image": images, "age": ages}), path)


@pytest.fixture
def config(tmp_path):
    path = write_run(
        tmp_path,
        task="regression",
        private={"name": "ages", "path": "ages.parquet", "labels": "age", "num_units": 1500},
        public={name: {"path": f"{name}.parquet", "labels": "age"} for name in ("alike", "turned")},
        privacy={"epsilon": 3, "delta": 1e-5, "insecure_seed": 0},
        proxies={"kind": "probe"},
        pretrain={"steps": 40},
        finetune={},
        evaluation={"resamples": 100, "release": True},
    )
    write_images(tmp_path / "ages.parquet", 1500, 0)
    write_images(tmp_path / "alike.parquet", 200, 1)
    write_images(tmp_path / "turned.parquet", 200, 2, sign=-1)
    return path


def test_a_run_predicts_numbers_in_their_own_unit(config, capsys):
    release = mixmin.run(config)
    found = evaluate(config)
    assert json.loads((release / "weights.json").read_text())["weights"]["age"]["alike"] > 0.8
    assert found["r2"] > 0.8
    low, high = json.loads((release / "metrics.json").read_text())["rmse_interval"]
    assert low <= found["rmse"] <= high
    assert "Root mean squared error" in report(config).read_text()
    capsys.readouterr()
    main(["predict", "--config", str(config), str(config.with_name("alike.parquet"))])
    header, *rows = capsys.readouterr().out.splitlines()
    assert header == "input,age,age low,age high"
    for predicted, low, high in (map(float, row.split(",")[-3:]) for row in rows):
        assert 350 < low < predicted < high < 650


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ({"private__label_range": [3, 1]}, "lowest, highest"),
        ({"private__labels": ["a", "b"]}, "one column of numbers"),
        ({"private__classes": ["old"]}, "does not apply"),
        ({"public__alike__split_by": "labels"}, "no classes"),
    ],
)
def test_keys_for_classes_are_refused(config, overrides, complaint):
    with pytest.raises(InputError, match=complaint):
        configure(config, **overrides)


def test_the_metrics_are_scikit_learns_on_the_known_labels():
    rng = np.random.default_rng(0)
    labels = 1e6 + rng.normal(size=(200, 1))
    outputs = labels + rng.normal(size=(200, 1))
    labels[:10] = np.nan
    found, _ = Errors(lambda: 1.0).assess(Scored(outputs, labels, np.arange(200) // 2, 100), lambda: None, 50)
    known = labels[10:], outputs[10:]
    assert found["rmse"] == pytest.approx(metrics.root_mean_squared_error(*known))
    assert found["r2"] == pytest.approx(metrics.r2_score(*known))
    assert found["metrics"]["mae"]["value"] == pytest.approx(metrics.mean_absolute_error(*known))

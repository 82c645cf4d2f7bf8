"""Whole runs on tables."""

import csv
import json
import runpy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import mixmin
from mixmin import InputError
from mixmin.cli import main
from mixmin.evaluate import evaluate
from mixmin.models.table_predict import predict_rows
from mixmin.pretrain import pretrain
from mixmin.report import report
from tests.tables.wards import COLUMNS, WARDS, stays, write_run
from tests.tiny import configure


def read(path):
    return json.loads(path.read_text())


def mechanisms(release):
    return [one["name"] for one in read(release / "privacy.json")["mechanisms"]]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    config = configure(write_run(folder), privacy__ledger=folder / "ledger.sqlite")
    return config, mixmin.run(config), evaluate(config)


def test_the_weights_find_the_site_whose_labels_are_turned(finished):
    _, release, found = finished
    assert read(release / "weights.json")["weights"]["septic"]["other/alike"] > 0.9
    assert found["macro_auroc"] > 0.8
    assert "column_ranges" not in mechanisms(release)


def test_the_report_draws_each_columns_curve(finished):
    config, _, found = finished
    curves = {one["name"]: one for one in found["curves"]}
    assert sorted(curves) == sorted(COLUMNS)
    age, ward = curves["age"], curves["ward"]
    assert np.polyfit(age["values"], age["after"][0][:-1], 1)[0] == pytest.approx(1 / 15, rel=0.4)
    assert ward["after"][0][:-1] == pytest.approx([WARDS[name] for name in ward["categories"]], abs=0.4)
    assert "What each column does" in report(config).read_text()


def test_the_export_predicts_from_raw_rows_without_mixmin(finished, tmp_path):
    _, release, _ = finished
    rows = tmp_path / "new.csv"
    rows.write_text("Ward,smoker,age,pulse\nmicu,yes,70,NA\nnew ward,FALSE,900,\n?,,,61.5\n")
    main(["predict", "--model", str(release), str(rows), "--out", str(tmp_path / "out.csv")])
    ours = [float(row["septic"]) for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())]
    snippet = (release / "README.md").read_text().partition("```python")[2].partition("```")[0]
    script = f"import sys; sys.modules['mixmin'] = None\n{snippet}\n"
    script += f"print(model.predict(csv.DictReader(open({str(rows)!r}))))"
    printed = subprocess.run(
        [sys.executable, "-c", script], cwd=release, capture_output=True, check=True
    ).stdout
    assert np.ravel(json.loads(printed)) == pytest.approx(ours, abs=1e-5)
    assert {file.suffix for file in (release / "model").iterdir()} == {".json", ".py", ".safetensors"}


def test_a_model_is_not_read_with_other_categories(finished):
    config, _, _ = finished
    public = stays(600, 1).assign(site="alike", ward="elsewhere")
    other = config.public["other"].model_copy(update={"path": str(config.output.with_name("other.csv"))})
    public.to_csv(other.path, index=False)
    with pytest.raises(InputError, match="no longer give the 'columns'"):
        evaluate(config.model_copy(update={"public": {"other": other}}))


@pytest.mark.parametrize(
    ("task", "private", "metric", "least"),
    [
        ("regression", {"labels": "days", "classes": []}, "r2", 0.7),
        ("multiclass", {"labels": "course", "classes": ["mild", "middling", "grave"]}, "macro_auroc", 0.8),
        (
            "multilabel",
            {"labels": ["septic", "smoker"], "classes": ["septic", "smoker"], "columns": COLUMNS[:3]},
            "macro_auroc",
            0.62,
        ),
    ],
)
def test_every_task(tmp_path, task, private, metric, least):
    config = write_run(tmp_path, task=task, private=private)
    mixmin.run(config)
    assert evaluate(config)[metric] > least


FACTORY = """
from torch import nn

def narrow(num_features, num_classes, width):
    return nn.Sequential(nn.Linear(num_features, width), nn.Tanh(), nn.Linear(width, num_classes))
"""


@pytest.mark.parametrize(
    ("model", "method"),
    [({"name": "mlp"}, "full"), ({"name": "own.py:narrow", "args": {"width": 8}}, "head")],
)
def test_other_networks(tmp_path, model, method):
    (tmp_path / "own.py").write_text(FACTORY)
    config = write_run(tmp_path, model=model, pretrain={"steps": 60}, finetune={"method": method})
    mixmin.run(config)
    assert evaluate(config)["macro_auroc"] > 0.8


def test_without_public_sets_the_ranges_are_bought(tmp_path):
    columns = {"age": None, "pulse": None, "smoker": {"range": [0, 1]}, "ward": {"categories": list(WARDS)}}
    config = write_run(tmp_path, public={}, private={"columns": columns})
    assert "column_ranges" in mechanisms(mixmin.run(config))
    found = evaluate(config)
    assert found["macro_auroc"] > 0.8
    pulses = next(one["values"] for one in found["curves"] if one["name"] == "pulse")
    assert 15 < pulses[0] < 65 < 95 < pulses[-1] < 260


def test_sites_may_lack_columns_and_name_them_differently(tmp_path):
    public = {
        "north": {"path": "north.csv", "decimal": ",", "aliases": {"Puls": "pulse", "Innere": "MICU"}},
        "south": {"path": "south.csv", "columns": ["ward"]},
    }
    config = write_run(tmp_path, public=public)
    north = stays(600, 1).drop(columns="age").rename(columns={"pulse": "Puls"}).replace("MICU", "Innere")
    north.to_csv(tmp_path / "north.csv", sep=";", decimal=",", index=False)
    stays(600, 2).assign(age="unusable").to_csv(tmp_path / "south.csv", index=False)
    release = mixmin.run(config)
    columns = {one["name"]: one for one in read(release / "model" / "mixmin.json")["columns"]}
    assert sorted(columns["ward"]["categories"]) == sorted(WARDS)
    assert "column_ranges" in mechanisms(release)
    found = evaluate(config)
    assert found["macro_auroc"] > found["before_finetuning"]["macro_auroc"] + 0.05


def test_inputs_tell_a_site_with_other_units(tmp_path):
    config = write_run(tmp_path, mixture={"input_shift": True})
    sites = [
        stays(600, 1).assign(site="alike"),
        stays(600, 2).assign(site="hertz").eval("pulse = pulse / 60"),
    ]
    pd.concat(sites).to_parquet(tmp_path / "public.parquet")
    assert read(mixmin.run(config) / "weights.json")["weights"]["septic"]["other/alike"] > 0.9


def test_trees_are_kept_only_where_they_win(finished, tmp_path):
    from safetensors.numpy import load_file

    assert load_file(finished[1] / "backbone" / "model.safetensors")["start.num_trees"] == 0
    config = write_run(tmp_path, mixture={"method": "uniform"}, public={"other": {"path": "public.parquet"}})
    for rows, file in ((stays(3000, 0), "private.csv"), (stays(3000, 1), "public.parquet")):
        rows["septic"] = ((rows.age > 55) ^ (rows.ward == "MICU")).astype(int)
        rows.to_csv(tmp_path / file) if file.endswith("csv") else rows.to_parquet(tmp_path / file)
    mixmin.run(config)
    assert evaluate(config)["macro_auroc"] > 0.98


@pytest.mark.parametrize("sign", [1, -1])
def test_a_small_site_borrows_the_rows_of_another_only_if_they_help(tmp_path, sign):
    path = write_run(tmp_path, count=60)
    sites = [stays(150, 1).assign(site="small"), stays(3000, 2, sign).assign(site="large")]
    pd.concat(sites).to_parquet(tmp_path / "public.parquet")

    def auroc(large):
        prior, test = {"other/small": 1 - large, "other/large": large}, stays(4000, 3)
        config = configure(path, output=tmp_path / str(large), mixture={"method": "fixed", "prior": prior})
        return roc_auc_score(test["septic"], predict_rows(pretrain(config), test)[:, 0])

    gain = auroc(0.001) - auroc(0)
    assert gain > 0.01 if sign > 0 else abs(gain) < 0.01


def test_the_shipped_code_takes_the_column_that_is_spelt_exactly(tmp_path):
    folder = mixmin.run(write_run(tmp_path, 300, finetune={"steps": 2})) / "model"
    shipped = runpy.run_path(str(folder / "table.py"))["load"](folder)
    row = {"age": 40, "pulse": 120, "ward": "MICU", "smoker": 1}
    assert (
        shipped.predict([row | {"Pulse": 80}])
        == shipped.predict([row])
        != shipped.predict([row | {"pulse": 80}])
    )
    with pytest.raises(ValueError, match="could be the column 'AGE' or 'Age'"):
        shipped.predict([{"AGE": 1, "Age": 2, "pulse": 3, "ward": "CCU", "smoker": 0}])

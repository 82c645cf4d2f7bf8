"""Survival, rows over time, arrays, and columns beside another input."""

import csv
import runpy

import numpy as np
import pandas as pd
import pytest
import torch
from lifelines import KaplanMeierFitter
from lifelines.utils import concordance_index
from torch import nn

import mixmin
from audit.options import Options
from audit.session import run_audit
from mixmin.cli import main
from mixmin.config.data import Data
from mixmin.data.tables.inputs import read_table
from mixmin.evaluation.measure import Scored
from mixmin.evaluation.survival import Concordance
from mixmin.models.table_predict import predict_rows
from tests import tiny

BUDGET = {"epsilon": 2, "delta": 1e-5, "insecure_seed": 0}


def cohort(count, seed):
    """The hazard falls with time, so that a constant one would be wrong."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=count)
    times, ends = 1000 * (rng.exponential(size=count) / np.exp(x)) ** 2, rng.uniform(200, 4000, count)
    return pd.DataFrame(
        {
            "id": [f"{seed}-{at}" for at in range(count)],
            "x": x,
            "days": np.minimum(times, ends).round(),
            "died": times <= ends,
        }
    )


def survival(folder, **more):
    private = {
        "name": "a",
        "path": cohort(5000, 0),
        "unit": "id",
        "columns": ["x"],
        "duration": "days",
        "event": "died",
        "horizons": [100, 1000],
    }
    return {
        "task": "survival",
        "modality": "table",
        "output": folder / "run",
        "private": private,
        "privacy": BUDGET,
        "evaluation": {"resamples": 100},
        **more,
    }


def hours(count, seed):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"stay": np.arange(count).repeat(5), "hour": rng.integers(48, size=5 * count)})
    rows["pulse"] = np.where(rng.random(len(rows)) < 0.3, np.nan, rng.normal(80, 15, len(rows)).round())
    return rows.assign(died=rows.groupby("stay")["pulse"].transform("max") > 100).sample(
        frac=1, random_state=0
    )


def series(folder):
    private = {
        "name": "a",
        "path": hours(3000, 0),
        "unit": "stay",
        "columns": ["pulse"],
        "labels": "died",
        "classes": ["died"],
        "series": {"record": "stay", "time": "hour"},
    }
    return {
        "task": "binary",
        "modality": "table",
        "output": folder / "run",
        "private": private,
        "privacy": BUDGET,
        "evaluation": {"resamples": 100},
    }


def signals(count, seed):
    rng = np.random.default_rng(seed)
    sick = rng.random(count) < 0.15
    return {
        "x": (rng.normal(size=(count, 2, 12)) + 0.5 * sick[:, None, None]).astype(np.float32),
        "sick": sick,
        "id": np.arange(count),
    }


def arrays(folder, **more):
    private = {"name": "a", "path": signals(3000, 0), "unit": "id", "labels": "sick", "classes": ["sick"]}
    return {
        "task": "binary",
        "modality": "array",
        "output": folder / "run",
        "private": private,
        "privacy": BUDGET,
        "evaluation": {"resamples": 100},
        **more,
    }


def beside(folder):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"image": [tiny.png(rng.integers(0, 255, (8, 8))) for _ in range(1500)], "id": range(1500)}
    )
    rows = rows.assign(age=rng.integers(20, 90, 1500), sex=rng.choice(["F", "M"], 1500))
    rows.assign(sick=(rows["age"] > 60) & (rows["sex"] == "F")).to_parquet(folder / "rows.parquet")
    private = {
        "name": "a",
        "path": folder / "rows.parquet",
        "unit": "id",
        "labels": "sick",
        "classes": ["sick"],
        "columns": ["age", "sex"],
    }
    model = {"name": "resnet9", "image_size": 8, "args": {"width": 4}}
    return {
        "task": "binary",
        "output": folder / "run",
        "private": private,
        "model": model,
        "privacy": BUDGET | {"epsilon": 4},
        "evaluation": {"resamples": 100},
    }


def test_the_metrics_agree_with_lifelines():
    rows = cohort(400, 1).assign(days=lambda own: own["days"] // 50, x=lambda own: own["x"].round(1))
    risks, labels = 1 / (1 + np.exp(-rows[["x"]].to_numpy())), rows[["days", "died"]].to_numpy(float)
    found, _ = Concordance((10.5,)).assess(Scored(risks, labels, np.arange(400) // 2, 200), lambda: None, 100)
    assert found["c_index"] == pytest.approx(concordance_index(rows["days"], -rows["x"], rows["died"]))
    own = found["horizons"]["10.5"]["metrics"]
    assert own["observed_risk"]["value"] == pytest.approx(
        1 - KaplanMeierFitter().fit(rows["days"], rows["died"]).predict(10.5)
    )
    observed = own["observed_risk"]["value"]
    assert own["null_brier"]["value"] == pytest.approx(observed * (1 - observed))
    # An event comes before a censoring at the same time.
    followed = KaplanMeierFitter().fit(rows["days"] - 0.1 * rows["died"] + 1, ~rows["died"]).predict
    squares = [
        risk**2 / followed(11.5) if time > 10.5 else died * (1 - risk) ** 2 / followed(time + 0.9)
        for (risk,), (time, died) in zip(risks, labels, strict=True)
    ]
    assert own["brier"]["value"] == pytest.approx(np.mean(squares))


@pytest.mark.parametrize(
    "public",
    [{}, {"other": {"path": cohort(400, 1)}, "turned": {"path": cohort(400, 2).eval("x = -x")}}],
    ids=len,
)
def test_survival_ranks_and_gives_the_true_risk_at_each_horizon(tmp_path, public):
    release = mixmin.run(config := survival(tmp_path, public=public))
    assert mixmin.evaluate.evaluate(config)["c_index"] > 0.69
    new = cohort(4000, 3)
    truth = 1 - np.exp(-np.sqrt([0.1, 1]) * np.exp(new[["x"]].to_numpy()))
    assert (np.abs(predict_rows(release / "model", new) - truth).mean(axis=0) < 0.06).all()
    page = mixmin.report.report(config).read_text()
    assert ("risk group" in page, "Decision curve" in page, "Macro" in page) == (True, True, False)


def test_the_estimator_takes_either_form_of_y_and_is_loaded_again(tmp_path):
    rows = cohort(3000, 0)
    y = rows[["died", "days"]].to_records(index=False)
    model = mixmin.PrivateSurvival(epsilon=2, delta=1e-5, name="a", horizons=[500]).fit(rows[["x"]], y)
    again = mixmin.PrivateSurvival.load(model.save(tmp_path / "saved"))
    assert again.score(rows[["x"]].to_numpy(), rows[["days", "died"]]) == model.score(rows[["x"]], y) > 0.68


def test_horizons_in_another_unit_are_refused(tmp_path):
    with pytest.raises(mixmin.InputError, match="unit of 'days'"):
        mixmin.run(mixmin.load_config(survival(tmp_path), {"private.horizons": [90_000]}))


def test_summaries_are_those_of_each_records_own_rows_before_the_cut_off():
    rows = hours(50, 0).assign(patient=lambda own: own["stay"] // 2, stay=lambda own: own["stay"] % 2)
    columns = [{"name": f"pulse ({name})", "ramps": 1} for name in ("last", "mean", "lowest", "highest")]
    spec = Data(path=rows, unit="patient", series={"record": "stay", "time": "hour", "until": 30})
    records = read_table(spec, columns, None, labels=None)
    masked = rows.assign(pulse=rows["pulse"].where(rows["hour"] <= 30)).sort_values(["hour", "pulse"])
    expected = masked.groupby(["patient", "stay"])["pulse"].agg(["last", "mean", "min", "max"])
    order = pd.MultiIndex.from_frame(rows[["patient", "stay"]].drop_duplicates())
    np.testing.assert_allclose(records.store[records.rows], expected.loc[order], rtol=1e-6)


def test_a_series_is_one_record_with_one_label_also_in_the_release(tmp_path):
    folder = mixmin.run(config := series(tmp_path)) / "model"
    assert mixmin.evaluate.evaluate(config)["macro_auroc"] > 0.93
    new = hours(40, 1).astype({"pulse": str})
    shipped = runpy.run_path(str(folder / "table.py"))["load"](folder).predict(new)
    np.testing.assert_allclose(shipped, predict_rows(folder, new), atol=1e-6)
    assert len(shipped) == 40
    with pytest.raises(mixmin.InputError, match="rows of one record"):
        mixmin.run(
            mixmin.load_config(
                config, {"output": tmp_path / "b", "private.path": new.assign(died=new["hour"] > 20)}
            )
        )


@pytest.mark.parametrize("has_body", [False, True])
def test_arrays_give_calibrated_risks(tmp_path, has_body):
    torch.manual_seed(0)
    body = nn.Sequential(
        nn.Conv1d(2, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 1)
    )
    mixmin.run(config := arrays(tmp_path, **({"model": body} if has_body else {})))
    found = mixmin.evaluate.evaluate(config)
    assert found["macro_auroc"] > 0.9
    assert abs(found["classes"]["sick"]["intercept"]["value"]) < 0.5


def test_arrays_are_the_same_from_any_file_and_are_updated(tmp_path, capsys):
    own = signals(3000, 0)
    np.savez(tmp_path / "all.npz", **own)
    np.save(tmp_path / "new.npy", own["x"][:3])
    release = mixmin.run(arrays(tmp_path))
    assert mixmin.run(mixmin.load_config(arrays(tmp_path), {"private.path": tmp_path / "all.npz"})) == release
    assert main(["predict", "--model", str(release), str(tmp_path / "new.npy")]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 4
    later = mixmin.load_config(
        arrays(tmp_path), {"output": tmp_path / "later", "private.path": signals(4000, 1)}
    )
    mixmin.update(later, release)
    assert mixmin.evaluate.evaluate(later)["last_release"]["macro_auroc"] > 0.9
    own["x"][5, 0, 0] = np.nan
    with pytest.raises(mixmin.InputError, match=r"row 6.*gap"):
        mixmin.run(mixmin.load_config(arrays(tmp_path), {"private.path": own}))


def test_a_column_beside_an_image_is_found_and_the_export_takes_both(tmp_path, capsys):
    release = mixmin.run(config := beside(tmp_path))
    assert mixmin.evaluate.evaluate(config)["macro_auroc"] > 0.9
    assert main(["predict", "--model", str(release), str(tmp_path / "rows.parquet"), "--keep", "age"]) == 0
    rows, truth = (
        list(csv.DictReader(capsys.readouterr().out.splitlines())),
        pd.read_parquet(tmp_path / "rows.parquet"),
    )
    assert np.corrcoef([float(row["sick"]) for row in rows], truth["sick"])[0, 1] > 0.7
    truth.assign(age=truth["age"][::-1].to_numpy()).to_parquet(tmp_path / "rows.parquet")
    with pytest.raises(mixmin.PrivacyRefusal, match="private data"):
        mixmin.run(config)


@pytest.mark.slow
@pytest.mark.parametrize("study", [survival, series, arrays, beside])
def test_the_audit_runs(tmp_path, study):
    config = mixmin.load_config(study(tmp_path), {"finetune.steps": 12, "privacy.epsilon": 1})
    results, _ = run_audit(
        "finetune", config, Options(gradient_canaries=300, input_canaries=30, background=100)
    )
    assert results["verdict"] == "pass"
    assert results["rows"][0]["control_is_caught"]

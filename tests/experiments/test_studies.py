import numpy as np
import pytest

import mixmin
from experiments.harness.mixtures.methods import METHODS
from experiments.harness.paired import mean
from experiments.harness.results import find
from experiments.studies import baselines
from mixmin.errors import InputError


def column(results, key):
    return [row[key] for row in results["rows"]]


def assert_gains(rows, name, baseline):
    """The rows differ, and each one's gain is over the row that it names."""
    assert len({row["score"] for row in rows}) > 1
    gains = [row["score"] - baseline["score"] for row in rows]
    assert [row[f"over_{name}"]["value"] for row in rows] == pytest.approx(gains, abs=2e-4)


def test_baselines_compares_every_method_and_resumes(quick, monkeypatch):
    results = quick("baselines")
    assert column(results, "method") == 2 * list(METHODS)
    assert set(column(results, "scope")) == {"all", "Atelectasis"}
    together = results["rows"][: len(METHODS)]
    for name in ("uniform", "namesake", "not_private"):
        assert_gains(together, name, find(together, method=name))
    for row in together:
        assert row["score"] == pytest.approx(mean(list(row["by_class"].values())), abs=2e-4)
    monkeypatch.setattr(mixmin, "run", lambda config: pytest.fail("a finished run ran again"), raising=False)
    assert quick("baselines") == results


def test_rare(quick):
    results = quick("rare")
    assert column(results, "method") == ["uniform", "learned", "not_private"]
    assert_gains(results["rows"], "uniform", results["rows"][0])


def test_composition(quick):
    results = quick("composition")
    assert column(results, "composition") == 2 * ["uniform", "parallel", "sequential"]
    assert column(results, "outputs") == 3 * [14] + 3 * [1]
    for rows in results["rows"][:3], results["rows"][3:]:
        assert_gains(rows, "uniform", rows[0])


def test_recipe(quick):
    results = quick("recipe")
    assert column(results, "step")[::6] == ["published", "prior"]
    assert 1.4 < results["epsilon_of_all_runs"] < 1.5
    gains = [row["over_previous"]["value"] for row in results["rows"][1:]]
    assert gains == pytest.approx(np.diff(column(results, "score")), abs=2e-4)
    assert any(gains)


def test_proxy_budget(quick):
    results = quick("proxy_budget")
    assert column(results, "proxy") == ["1", "probe", "uniform"]
    assert column(results, "cosine_without_privacy")[0] == 1 > column(results, "cosine_without_privacy")[1]


def test_hospitals(quick):
    results = quick("hospitals")
    assert column(results, "trained_at") == ["nih", "kermany"]
    assert column(results, "score") != column(results, "own_hospital")


def test_architectures(quick):
    results = quick("architectures")
    assert column(results, "epsilon") == [1, None]
    assert_gains(results["rows"], "no_privacy", results["rows"][1])


def test_mistakes_are_named(quick, tmp_path):
    with pytest.raises(InputError, match="--xrays"):
        baselines.main(["--work", str(tmp_path)])
    with pytest.raises(InputError, match=r"has no nih_private\.parquet"):
        baselines.main(["--work", str(tmp_path), "--xrays", str(tmp_path)])
    with pytest.raises(InputError, match="Effusion"):
        quick("baselines", "--findings", "Efusion")


def test_starts(quick):
    results = quick("starts")
    assert [row["start"] for row in results["heads"]] == ["random", "imagenet", "xrays_dp", "xrays"]
    moved = {row["method"]: row["displacement"]["value"] for row in results["methods"]}
    assert moved["head"] == 0 < min(moved["lora"], moved["full"], moved["full_refit"])
    assert results["methods"][-1]["over_full"]["low"] <= results["methods"][-1]["over_full"]["high"]

"""Releases as sources, and their merges."""

import json
import runpy
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from scipy.special import logit
from sklearn.metrics import roc_auc_score

import mixmin
from mixmin import InputError, PrivacyRefusal
from mixmin.cli import main
from mixmin.mixture.evidence import Contribution, best_shares
from mixmin.models.table_predict import predict_rows
from tests.tables.wards import WARDS, stays

TEST = stays(2000, 99)
DECLARED = {"age": {"range": [20, 90]}, "pulse": {"range": [40, 120]}, "ward": {"categories": list(WARDS)}}


def settings(folder, name, rows, columns=DECLARED, epsilon=3, **more):
    private = {"name": name, "path": rows, "unit": "patient", "labels": "septic", "classes": ["septic"]}
    return {
        "task": "binary",
        "modality": "table",
        "output": folder / name,
        "private": private
        | {"columns": columns, "num_units": rows["patient"].nunique()}
        | more.pop("private", {}),
        "privacy": {"epsilon": epsilon, "delta": 1e-5, "ledger": folder / "ledger.sqlite"},
        "split": {"test": 0},
    } | more


def logits(release, rows=TEST):
    return logit(predict_rows(release / "model", rows)[:, 0])


def stated(release, name="privacy.json"):
    return json.loads((release / name).read_text())


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """With other columns, ranges and categories, one with trees from a public set, and one that misleads."""
    folder = tmp_path_factory.mktemp("sites")
    other = {"Age": {"range": [0, 120]}, "ward": {"categories": ["ccu", "MICU"]}, "smoker": {"range": [0, 1]}}
    configs = [
        settings(folder, "a", stays(1200, 1)),
        settings(folder, "b", stays(600, 2), other, epsilon=2),
        settings(
            folder, "c", stays(1200, 3), ["age", "pulse", "ward"], public={"open": {"path": stays(1500, 4)}}
        ),
        settings(folder, "turned", stays(1200, 5, sign=-1)),
    ]
    return {one["private"]["name"]: mixmin.run(one) for one in configs}


def test_a_merge_has_the_weighted_mean_of_the_logits_and_runs_without_mixmin(sites, tmp_path):
    assert main(["merge", *(str(sites[name]) for name in "abc"), "--out", str(tmp_path / "m")]) == 0
    rows = TEST.assign(ward=TEST["ward"].mask(TEST.index % 7 == 0, "new").mask(TEST.index % 9 == 0))
    each = np.stack([logits(sites[name], rows) for name in "abc"], axis=1)
    shares = [one["weight"] for one in stated(tmp_path / "m/model", "evidence.json")["runs"].values()]
    assert shares[0] == pytest.approx(shares[2]) and shares[1] < shares[0] / 2  # noqa: PT018
    np.testing.assert_allclose(logits(tmp_path / "m", rows), each @ shares, atol=1e-4)
    shipped = runpy.run_path(str(tmp_path / "m/model/table.py"))["load"](tmp_path / "m/model")
    np.testing.assert_allclose(shipped.logits(rows.to_dict("records"))[:, 0], each @ shares, atol=1e-4)
    found = stated(tmp_path / "m")
    assert [found["epsilon"], found["at_two_sites"]["epsilon"], found["at_all_sites"]["epsilon"]] == [3, 6, 8]


def test_a_site_that_comes_twice_counts_once(sites, tmp_path):
    first = mixmin.merge([sites["a"], sites["c"]], tmp_path / "first")
    again = mixmin.merge([first, sites["a"]], tmp_path / "again")
    assert len(stated(again)["starts_from"]) == 2
    np.testing.assert_allclose(logits(again), logits(first), atol=0.02)
    assert len(stated(again / "model", "mixmin.json")["members"]) == 2


def test_shares_are_those_of_the_three_runs_weighed_by_themselves():
    a, b, c = (Contribution(units, 0.3) for units in (1000, 2000, 4000))
    share = a.precision / (a.precision + b.precision)
    both = {"a": Contribution(1000, 0.3, share), "b": Contribution(2000, 0.3, 1 - share)}
    total = a.precision + b.precision + c.precision
    np.testing.assert_allclose(
        best_shares([both, {"c": c}]), [1 - c.precision / total, c.precision / total], rtol=1e-3
    )


def test_a_further_site_finds_out_the_one_that_misleads_and_states_them_all(sites, tmp_path):
    public = {name: {"model": str(path)} for name, path in sites.items()}
    release = mixmin.run(settings(tmp_path, "new", stays(1500, 6), ["age", "pulse", "ward"], public=public))
    weights = stated(release, "weights.json")["weights"]["septic"]
    assert list(weights) == [*sites, "no knowledge"]
    assert weights["turned"] < 0.1
    assert roc_auc_score(TEST["septic"], logits(release)) > 0.8
    assert [one["epsilon"] for one in stated(release)["starts_from"]] == [3, 2, 3, 3]
    assert "column_ranges" not in [one["name"] for one in stated(release)["mechanisms"]]
    assert str(sites["a"]) not in "".join(file.read_text("latin-1") for file in release.rglob("*.*"))


def test_with_only_a_misleading_source_the_run_learns_by_itself(sites, tmp_path):
    public = {"turned": {"model": str(sites["turned"])}}
    release = mixmin.run(settings(tmp_path, "new", stays(1500, 6), public=public))
    assert roc_auc_score(TEST["septic"], logits(release)) > 0.78


@pytest.mark.parametrize("model", ["additive", "mlp"])
def test_a_release_is_joined_or_distilled_beside_a_public_set(sites, tmp_path, model):
    public = {"a": {"model": str(sites["a"])}, "open": {"path": stays(800, 7, sign=-1)}}
    fixed = {"method": "fixed", "prior": {"a": 1}}
    config = settings(
        tmp_path, "new", stays(100, 6), epsilon=0, public=public, mixture=fixed, model={"name": model}
    )
    assert np.corrcoef(logits(mixmin.run(config)), logits(sites["a"]))[0, 1] > (
        0.9999 if model == "additive" else 0.95
    )


def test_what_can_be_neither_is_refused_before_the_charge(sites, tmp_path):
    config = settings(
        tmp_path, "new", stays(900, 6), public={"a": {"model": str(sites["a"])}}, model={"name": "mlp"}
    )
    with pytest.raises(InputError, match=r"public\.a\.model: .* no public set"):
        mixmin.run(config)


def test_a_release_without_privacy_is_refused(sites, tmp_path):
    plain = mixmin.run(settings(tmp_path, "plain", stays(300, 6), epsilon=float("inf")))
    with pytest.raises(PrivacyRefusal, match="without privacy"):
        mixmin.merge([sites["a"], plain], tmp_path / "m")
    with pytest.raises(PrivacyRefusal, match=r"public\.plain\.model: .* without privacy"):
        mixmin.run(settings(tmp_path, "new", stays(900, 7), public={"plain": {"model": str(plain)}}))


def described(**changes):
    def change(model):
        (model / "mixmin.json").write_text(json.dumps(stated(model, "mixmin.json") | changes))

    return change


def poisoned(model):
    tensors = load_file(model / "model.safetensors")
    save_file(tensors | {"network.bias": tensors["network.bias"] / 0 * 0}, model / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda model: (model / "lineage.json").unlink(), "lineage.json is missing"),
        (lambda model: (model / "model.safetensors").write_text("x"), "damaged"),
        (described(built_in=False, factory="own"), "runs only code that a config names"),
        (described(columns=[{"name": "age", "ramps": 10**9}]), "cannot load"),
        (described(classes=[]), "damaged"),
        (poisoned, "not all finite"),
    ],
)
def test_a_damaged_release_is_refused_and_its_code_never_runs(sites, tmp_path, damage, said):
    foreign = shutil.copytree(sites["b"], tmp_path / "foreign")
    for name in ("model.py", "table.py", "values.py"):
        (foreign / "model" / name).write_text("raise SystemExit('ran')")
    assert (
        "ran'" not in (mixmin.merge([sites["a"], foreign], tmp_path / "sound") / "model/table.py").read_text()
    )
    damage(foreign / "model")
    with pytest.raises(InputError, match=said):
        mixmin.merge([sites["a"], foreign], tmp_path / "m")
    assert not (tmp_path / "m").exists()

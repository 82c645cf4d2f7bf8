import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context, get_config
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score
from sklearn.pipeline import make_pipeline

import mixmin
from mixmin import InputError, PrivacyRefusal, PrivateClassifier, PrivateRegressor
from mixmin.privacy.ledger import Ledger
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.runs.scratch import scratch_folder
from tests.tables.wards import COLUMNS, stays

ROWS, OTHER, TEST = stays(2000, 0), stays(500, 1), stays(500, 2)
BUDGET = {"epsilon": 2, "delta": 1e-5, "name": "stays"}


def test_a_classifier_states_its_guarantee_and_survives_pickling(tmp_path):
    model = PrivateClassifier(**BUDGET, classes=["well", "ill"])
    names = {0: "well", 1: "ill"}
    public = {"other": (OTHER[COLUMNS], OTHER.septic.map(names))}
    model.fit(ROWS[COLUMNS], ROWS.septic.map(names), groups=ROWS.patient, public=public)
    assert (model.statement_["epsilon"], model.statement_["unit"]) == (2, "patient")
    assert any("transformer" in limit and "grid search" in limit for limit in model.statement_["not_covered"])
    assert model.classes_.tolist() == ["ill", "well"]
    chances = pickle.loads(pickle.dumps(model)).predict_proba(TEST[COLUMNS[::-1]])
    assert roc_auc_score(TEST.septic, chances[:, 0]) > 0.8
    assert model.score(TEST[COLUMNS].to_numpy(), TEST.septic.map(names)) > 0.7
    assert (model.save(tmp_path / "release") / "model" / "table.py").exists()


def test_each_fit_of_a_search_is_charged_until_the_cap_refuses(tmp_path):
    settings = {"privacy.lifetime_epsilon": 4.2, "finetune.steps": 20}
    model = PrivateRegressor(**BUDGET, unit="patient", settings=settings, ledger=tmp_path / "own.sqlite")
    search = GridSearchCV(model, {"columns": [COLUMNS]}, cv=KFold(2), error_score="raise")
    inputs, public = ROWS[["patient", *COLUMNS]], {"other": OTHER}
    search.fit(inputs, ROWS.days, public=public)
    assert search.score(TEST, TEST.days) > 0.6
    assert [charge.stage for charge in Ledger(tmp_path / "own.sqlite").charges("stays")].count(
        "finetune"
    ) == 3
    with pytest.raises(PrivacyRefusal, match="lifetime_epsilon"):
        model.fit(inputs, ROWS.days, public=public)


def test_declared_classes_and_categories_count_and_a_frames_levels_do_not(tmp_path):
    inputs = ROWS[["age", "ward"]].astype({"ward": "category"})
    levels = inputs.assign(ward=inputs["ward"].cat.add_categories("only a level"))
    found = PrivateClassifier(**BUDGET, classes=[0, 1]).fit(levels, ROWS.septic).save(tmp_path / "found")
    assert "only a level" not in (found / "model" / "mixmin.json").read_text()
    columns = {"age": {"range": [0, 100]}, "ward": {"categories": ["MICU", "SICU"]}}
    model = PrivateClassifier(**BUDGET, classes=[0, 1, 2], columns=columns).fit(inputs, ROWS.septic)
    assert model.predict_proba(TEST).shape == (500, 3)
    assert "CCU" not in (model.save(tmp_path / "release") / "model" / "mixmin.json").read_text()


def test_the_private_rows_are_no_public_set():
    with pytest.raises(PrivacyRefusal, match=r"also appear in public\.all"):
        PrivateClassifier(**BUDGET, classes=[0, 1]).fit(ROWS[COLUMNS], ROWS.septic, public={"all": ROWS})


@pytest.mark.parametrize(
    ("arguments", "fitted", "complaint"),
    [
        ({}, {}, "declare `classes`"),
        ({"classes": [1, 2]}, {}, "0 is not among"),
        ({"classes": [0, 1]}, {"groups": np.arange(2000.0)}, "floats"),
        ({"classes": [0, 1], "unit": "pulse"}, {}, "floats"),
        ({"classes": [0, 1]}, {"groups": [1, 2]}, "one entry for each"),
        ({"classes": [0, 1]}, {"public": {"other": OTHER[COLUMNS]}}, "must be a pair"),
    ],
)
def test_mistakes_cost_nothing(tmp_path, arguments, fitted, complaint):
    with pytest.raises(InputError, match=complaint):
        PrivateClassifier(**BUDGET, **arguments).fit(ROWS[COLUMNS], ROWS.septic, **fitted)
    assert not any(tmp_path.iterdir())


def quick(settings=(), **arguments):
    settings = {"finetune.steps": 2, "finetune.sample_rate": 1, **dict(settings)}
    return PrivateClassifier(**BUDGET, classes=[0, 1], settings=settings, **arguments)


def charges(folder):
    return Ledger(folder / "ledger.sqlite").charges("stays")


def test_dummy_columns_are_refused_unless_they_are_declared(tmp_path):
    rare = pd.DataFrame({"age": ROWS.age, "diagnosis": ["flu"] * 1999 + ["kuru"]})
    for inputs in (pd.get_dummies(rare, drop_first=True), dummies := pd.get_dummies(ROWS[["age", "ward"]])):
        with pytest.raises(PrivacyRefusal, match="get_dummies"):
            quick().fit(inputs, ROWS.septic)
    assert not charges(tmp_path)
    quick(columns=list(dummies)).fit(dummies, ROWS.septic)
    quick().fit(pd.DataFrame({"is_smoker": ROWS.smoker, "is_old": ROWS.age > 70}), ROWS.septic)


@pytest.mark.parametrize(("settings", "is_said"), [({}, False), ({"private.unit": None}, True)])
def test_only_the_user_says_that_each_row_is_a_unit(monkeypatch, settings, is_said):
    configs = []
    monkeypatch.setattr(
        "mixmin.estimators.base.run", lambda config: configs.append(config) or mixmin.run(config)
    )
    quick(settings).fit(ROWS[["age"]], ROWS.septic)
    assert ("unit" in configs[0].private.model_fields_set) == is_said


def grid_search(model, inputs):
    GridSearchCV(model, {"num_units": [1000]}, cv=GroupKFold(2), error_score="raise").fit(
        inputs, ROWS.septic, groups=ROWS.patient
    )


def cross_validation(model, inputs):
    given = {"groups": ROWS.patient}
    given = {"params": given} if get_config()["enable_metadata_routing"] else given
    cross_val_score(model, inputs, ROWS.septic, cv=GroupKFold(2), error_score="raise", **given)


@pytest.mark.parametrize("search", [grid_search, cross_validation])
@pytest.mark.parametrize("routes", [False, True])
def test_a_search_with_groups_never_protects_rows_alone(tmp_path, search, routes):
    with config_context(enable_metadata_routing=routes):
        deprived = quick().set_fit_request(groups=False) if routes else quick()
        for model in (deprived, make_pipeline(deprived)):
            with pytest.raises(PrivacyRefusal, match="keeps `groups`"):
                search(model, ROWS[["age"]])
        assert not charges(tmp_path)
        if routes:
            search(quick(), ROWS[["age"]])
        search(quick(unit="patient"), ROWS[["age", "patient"]])
    assert {charge.fingerprint["private.unit"] for charge in charges(tmp_path)} == {'"patient"'}


def test_a_search_may_protect_rows_if_it_has_no_groups_or_says_so():
    cross_val_score(quick(), ROWS[["age"]], ROWS.septic, cv=2, error_score="raise")
    cross_validation(quick({"private.unit": None}), ROWS[["age"]])


def test_an_interrupted_fit_resumes_and_a_finished_one_is_charged_again(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def fit():
        quick().fit(ROWS[["age"]], ROWS.septic, groups=ROWS.patient)

    with monkeypatch.context() as patch:
        patch.setattr(GaussianMechanism, "add_noise", interrupt)
        with pytest.raises(KeyboardInterrupt):
            fit()
    for count in (1, 2):
        fit()
        assert [charge.state for charge in charges(tmp_path)] == ["finished"] * count
        assert not any(path.is_dir() for path in tmp_path.iterdir())


def test_equal_fits_at_one_time_have_a_folder_each(tmp_path):
    with (
        scratch_folder(tmp_path / "ledger", "key") as one,
        scratch_folder(tmp_path / "ledger", "key") as other,
    ):
        assert one != other

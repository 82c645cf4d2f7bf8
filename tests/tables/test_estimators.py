import pickle

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold

from mixmin import InputError, PrivacyRefusal, PrivateClassifier, PrivateRegressor
from mixmin.privacy.ledger import Ledger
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
    with pytest.raises(InputError, match=r"private\.columns\.ward\.categories"):
        PrivateClassifier(**BUDGET, classes=[0, 1]).fit(inputs, ROWS.septic)
    columns = {"age": {"range": [0, 100]}, "ward": {"categories": ["MICU", "SICU"]}}
    model = PrivateClassifier(**BUDGET, classes=[0, 1, 2], columns=columns).fit(inputs, ROWS.septic)
    assert model.predict_proba(TEST).shape == (500, 3)
    assert "CCU" not in (model.save(tmp_path / "release") / "model" / "mixmin.json").read_text()


def test_the_private_rows_are_no_public_set():
    with pytest.raises(PrivacyRefusal, match="every row of X"):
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
    assert not (tmp_path / "ledger.sqlite").exists()

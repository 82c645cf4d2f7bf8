"""scikit-learn's own checks of an estimator, and the frames that its users pass."""

import numpy as np
import polars as pl
import pytest
from sklearn.model_selection import cross_val_predict
from sklearn.utils.estimator_checks import parametrize_with_checks

from mixmin import PrivateClassifier, PrivateRegressor
from tests.tables.wards import COLUMNS, stays

BUDGET = {"epsilon": 50, "delta": 1e-5, "name": "checks", "settings": {"finetune.steps": 8}}
_FRESH_NOISE = "each fit draws new, secret noise"
_DECLARED = "classes are declared, and never read off y"
_ANY_CELL = "each cell is read by itself, whatever the array's type"
FAILS = {}


@pytest.mark.slow
@parametrize_with_checks(
    [PrivateClassifier(classes=[0, 1, 2, 3], **BUDGET), PrivateRegressor(label_range=(-3, 3), **BUDGET)],
    expected_failed_checks=lambda _: FAILS,
)
def test_estimator(estimator, check):
    check(estimator)


def test_a_frame_of_polars_is_read_by_its_names_and_a_saved_model_is_loaded(tmp_path):
    rows = stays(1500, 0)
    y = np.where(rows["septic"], "yes", "no")
    model = PrivateClassifier(classes=["no", "yes"], **BUDGET).fit(pl.from_pandas(rows[COLUMNS]), y[:, None])
    loaded = PrivateClassifier.load(model.save(tmp_path / "saved"))
    np.testing.assert_array_equal(
        loaded.predict(pl.from_pandas(rows[COLUMNS[::-1]])), model.predict(rows[COLUMNS])
    )
    assert (
        cross_val_predict(model, rows[COLUMNS], y, cv=2, method="predict_proba")[y == "yes", 1].mean() > 0.6
    )

"""scikit-learn's own checks of an estimator, and the frames that its users pass."""

import numpy as np
import polars as pl
import pytest
from sklearn.model_selection import cross_val_predict
from sklearn.utils.estimator_checks import parametrize_with_checks

from mixmin import PrivateClassifier, PrivateRegressor
from tests.tables.wards import COLUMNS, stays

BUDGET = {
    "epsilon": 50,
    "delta": 1e-5,
    "name": "checks",
    "settings": {"finetune.steps": 8, "privacy.insecure_seed": 0},
}
FAILS = {
    "check_supervised_y_no_nan": "a label is bounded or masked by itself, so that one unit cannot stop a fit",
    "check_classifiers_one_label": "that only one class occurs is private, so all declared ones are fitted",
    "check_classifiers_regression_target": "the classes are declared, and y's type is never read off its "
    "values",
}


class Declaring(PrivateClassifier):
    """The checks cannot declare their classes, so this does it for them."""

    def fit(self, X, y, groups=None, public=None):
        declared, self.classes = (
            self.classes,
            self.classes if y is None else np.unique(np.asarray(y)).tolist(),
        )
        try:
            return super().fit(X, y, groups, public)
        finally:
            self.classes = declared


@pytest.mark.slow
@parametrize_with_checks(
    [Declaring(classes=[0, 1], **BUDGET), PrivateRegressor(label_range=(-3, 3), **BUDGET)],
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

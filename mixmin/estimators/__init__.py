"""scikit-learn's face on a run on a table."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import logit
from sklearn.base import ClassifierMixin, RegressorMixin

from mixmin.config.names import DESCRIPTION
from mixmin.errors import InputError
from mixmin.estimators.base import PrivateEstimator, scopes_of_sklearn
from mixmin.estimators.frames import Keys, one_column
from mixmin.evaluation.measure import Scored
from mixmin.evaluation.survival import Concordance
from mixmin.runs.folder import MODEL
from mixmin.storage import free_name

__all__ = ["PrivateClassifier", "PrivateRegressor", "PrivateSurvival"]


class PrivateClassifier(ClassifierMixin, PrivateEstimator):  # type: ignore[misc]
    """A classifier of a table's rows with (epsilon, delta)-differential privacy. `statement_` states it.

    Args:
        name: how the ledger knows the data set.
        classes: the values that y may hold, which are never read off it. If y has a 0/1 column for each
            label, the labels' names.
        columns: as `private.columns`. Left out, all of X's, unless some look like dummies. X's dtypes and
            category levels decide nothing.
        unit: the column of X that says whose row this is. `settings={"private.unit": None}` says that each
            row is a unit, although X has a column for a person or a search has groups.
        num_units: a rough, public count of the units. Left out, a noisy one is charged.
        settings: further keys of a config, such as `{"privacy.lifetime_epsilon": 3}`.
    """

    _TASKS = ("binary", "multiclass", "multilabel")

    def __init__(
        self,
        *,
        epsilon: float | None = None,
        delta: float | None = None,
        name: str | None = None,
        classes: Sequence[Any] | None = None,
        columns: Sequence[str] | Keys | None = None,
        unit: str | None = None,
        num_units: int | None = None,
        ledger: str | os.PathLike[str] | None = None,
        settings: Keys | None = None,
    ) -> None:
        self.epsilon, self.delta, self.name, self.classes = epsilon, delta, name, classes
        self.columns, self.unit, self.num_units = columns, unit, num_units
        self.ledger, self.settings = ledger, settings

    def _fit(self, X: Any, y: Any, groups: Any, public: Mapping[str, Any] | None, last: Path | None) -> Self:
        super()._fit(X, y, groups, public, last)
        self._is_multilabel = json.loads(self._files[f"{MODEL}/{DESCRIPTION}"])["task"] == "multilabel"
        self.classes_ = np.array(self.classes) if self._is_multilabel else np.unique(self._declared)
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """[rows, classes], in the order of `classes_`."""
        found = self._predictions(X)
        return np.hstack([1 - found, found]) if found.shape[1] < len(self.classes_) else found

    def predict(self, X: Any) -> NDArray[Any]:
        found = self.predict_proba(X)
        return (found > 0.5).astype(int) if self._is_multilabel else self.classes_[found.argmax(axis=1)]

    def decision_function(self, X: Any) -> NDArray[np.float64]:
        """Log-odds: [rows] for two classes, and otherwise [rows, classes]."""
        found = logit(self._predictions(X).clip(1e-300, 1 - 1e-16))
        return np.asarray(found[:, 0] if found.shape[1] < len(self.classes_) else found)

    def _saved(self) -> Keys:
        return {"classes": self.classes_.tolist()}

    def _restore(self, saved: Keys, described: Keys) -> None:
        self._is_multilabel = described["task"] == "multilabel"
        self.classes = saved.get("classes", [0, 1] if described["task"] == "binary" else described["classes"])
        self.classes_ = np.array(self.classes)

    def _cells(self, y: Any) -> NDArray[Any]:
        assert self.classes is not None
        cells = np.asarray(y, dtype=object) if len(self.classes) == 1 else one_column(y)
        # cross_val_predict numbers the classes before it fits.
        encoder = next(
            (own.get("le") for name, own in scopes_of_sklearn() if name == "cross_val_predict"), None
        )
        is_numbered = encoder is not None and all(type(cell) is int for cell in cells.flat)
        return (
            np.asarray(encoder.classes_[cells.astype(int)], dtype=object)
            if encoder and is_numbered
            else cells
        )

    @property
    def _declared(self) -> list[Any]:
        """One class alone is the positive one, as in a config, and y then says whether a row has it."""
        assert self.classes is not None
        return [0, 1] if len(self.classes) == 1 else list(self.classes)

    def _labelled(self, y: Any, taken: Sequence[str]) -> tuple[str, Keys, Keys]:
        if self.classes is None or isinstance(self.classes, str) or not len(self.classes):
            raise InputError("declare `classes`, such as [0, 1]; reading them off y would leak")
        cells = self._cells(y)
        if cells.ndim == 2:
            if cells.shape[1] != len(self.classes):
                raise InputError(f"y has {cells.shape[1]} columns, and `classes` names {len(self.classes)}")
            is_named = isinstance(y, pd.DataFrame) and set(y.columns) == set(self.classes)
            flags = np.asarray(y[list(self.classes)], dtype=object) if is_named else cells
            task, columns = "multilabel", dict(zip(self.classes, flags.T, strict=True))
        else:
            classes, is_known = np.unique(self._declared).tolist(), ~pd.isna(cells)
            flags = np.stack([np.where(is_known, cells, np.array(None)) == one for one in classes])
            if (unlisted := np.flatnonzero(is_known & ~flags.any(axis=0))).size:
                raise InputError(
                    f"y, row {unlisted[0] + 1}: {cells[unlisted[0]]!r} is not among {classes}. Unknown label "
                    "type: declare it in `classes`"
                )
            pairs = list(zip(classes, np.where(is_known, flags, np.array(None)), strict=True))
            task, columns = ("binary", dict(pairs[1:])) if len(classes) == 2 else ("multiclass", dict(pairs))
        named = {free_name(f"class {name}", taken): values for name, values in columns.items()}
        return task, {"labels": list(named), "classes": list(named)}, named


class PrivateRegressor(RegressorMixin, PrivateEstimator):  # type: ignore[misc]
    """As `PrivateClassifier`, for a number. Without `label_range`, y's range is the public sets'."""

    _TASKS = ("regression",)

    def __init__(
        self,
        *,
        epsilon: float | None = None,
        delta: float | None = None,
        name: str | None = None,
        label_range: tuple[float, float] | None = None,
        columns: Sequence[str] | Keys | None = None,
        unit: str | None = None,
        num_units: int | None = None,
        ledger: str | os.PathLike[str] | None = None,
        settings: Keys | None = None,
    ) -> None:
        self.epsilon, self.delta, self.name, self.label_range = epsilon, delta, name, label_range
        self.columns, self.unit, self.num_units = columns, unit, num_units
        self.ledger, self.settings = ledger, settings

    def predict(self, X: Any) -> NDArray[np.float64]:
        return self._predictions(X)[:, 0]

    def _labelled(self, y: Any, taken: Sequence[str]) -> tuple[str, Keys, Keys]:
        name = free_name("prediction", taken)
        return "regression", {"labels": name, "label_range": self.label_range}, {name: one_column(y)}


class PrivateSurvival(PrivateEstimator):
    """As `PrivateClassifier`, for the time to an event. y has two columns, the follow-up and whether it ended
    in the event, or is one of scikit-survival's arrays.

    Args:
        horizons: the times at which risks are wanted.
    """

    _TASKS = ("survival",)

    def __init__(
        self,
        *,
        epsilon: float | None = None,
        delta: float | None = None,
        name: str | None = None,
        horizons: Sequence[float] | None = None,
        columns: Sequence[str] | Keys | None = None,
        unit: str | None = None,
        num_units: int | None = None,
        ledger: str | os.PathLike[str] | None = None,
        settings: Keys | None = None,
    ) -> None:
        self.epsilon, self.delta, self.name, self.horizons = epsilon, delta, name, horizons
        self.columns, self.unit, self.num_units = columns, unit, num_units
        self.ledger, self.settings = ledger, settings

    def predict_risks(self, X: Any) -> NDArray[np.float64]:
        """[rows, horizons]: the chance that the event has come by each."""
        return self._predictions(X)

    def predict(self, X: Any) -> NDArray[np.float64]:
        """The risk at the last horizon."""
        return self._predictions(X)[:, -1]

    def score(self, X: Any, y: Any) -> float:
        """Harrell's C-index."""
        labels = np.array(_follow_up(y), dtype=np.float64).T
        scored = Scored(self._predictions(X), labels, np.zeros(len(labels), dtype=np.intp), 1)
        return float(Concordance(()).parts(scored)(np.ones((1, 1))).item())

    def _labelled(self, y: Any, taken: Sequence[str]) -> tuple[str, Keys, Keys]:
        names = {key: free_name(key, taken) for key in ("duration", "event")}
        horizons = None if self.horizons is None else np.ravel(self.horizons).tolist()
        return (
            "survival",
            names | {"horizons": horizons},
            dict(zip(names.values(), _follow_up(y), strict=True)),
        )


def _follow_up(y: Any) -> list[Any]:
    if fields := getattr(getattr(y, "dtype", None), "names", None):
        return [y[name] for name in sorted(fields, key=lambda name: y.dtype[name].kind == "b")]
    if np.ndim(y) != 2 or np.shape(y)[1] != 2:
        raise InputError("y must have two columns: the follow-up, and whether it ended in the event")
    return list(np.asarray(y, dtype=object).T)

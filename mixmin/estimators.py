"""scikit-learn's face on a run on a table."""

from __future__ import annotations

import inspect
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from mixmin.config import Config, load_config
from mixmin.errors import InputError, Outdated, PrivacyRefusal, explained
from mixmin.pipeline import run
from mixmin.runs.folder import MODEL, STATEMENT, ledger_path
from mixmin.runs.scratch import scratch_folder
from mixmin.storage import digest, free_name
from mixmin.tasks.modalities.table.predict import predict_rows

Keys = dict[str, Any]

_UNIT = "private.unit"
_SEPARATOR = re.compile(r"[\W_]")
_FEWEST_FLAGGED = 3


class _PrivateEstimator(BaseEstimator):  # type: ignore[misc]
    __metadata_request__fit: ClassVar[Keys] = {"groups": True}

    def fit(self, X: Any, y: Any, groups: Any = None, public: Mapping[str, Any] | None = None) -> Self:
        """Run all stages. Each call is a new charge on the ledger, also in a search or a cross-validation,
        unless it repeats one that was interrupted.

        Args:
            groups: each row's unit id, as text or integers. A search hands them on only if it routes
                metadata, so otherwise name a column of X as `unit`.
            public: by name, a pair (X, y), or a DataFrame that has y's column.
        """
        if not self.name or self.epsilon is None or self.delta is None:
            raise InputError("give epsilon, delta and name, by which the ledger knows this data set")
        inputs = _frame(X)
        names = [str(name) for name in inputs.columns]
        task, keys, labels = self._labelled(y, names)
        private = _joined(inputs, labels, "y")
        overrides = dict(self.settings or {})
        unit = overrides.get(_UNIT, self.unit)
        if self.unit not in (None, unit) or (groups is not None and _UNIT in overrides and unit is None):
            raise InputError(f"settings has another {_UNIT} than `unit` or `groups` means; give one of them")
        if groups is not None and unit is None:
            unit = str(getattr(groups, "name", None) or "groups")
            private = _joined(private, {unit: groups}, "groups")
        elif groups is not None and not np.array_equal(private.get(unit), np.asarray(groups, dtype=object)):
            # A splitter's groups reach here too.
            raise InputError(
                f"groups differs from the unit {unit!r}; give one of them. To keep a search's groups for its "
                "folds, call set_fit_request(groups=False)"
            )
        if unit in private.columns and any(isinstance(one, float | np.floating) for one in private[unit]):
            raise InputError(
                f"the unit ids in {unit!r} are floats, or some are missing. A float may have been rounded, "
                "which would join different people; read the ids as text or as integers"
            )
        sets = {name: {"path": self._public(name, own, y, names)} for name, own in (public or {}).items()}
        columns = [name for name in names if name != unit] if self.columns is None else self.columns
        if isinstance(X, pd.DataFrame) and self.columns is None and "private.columns" not in overrides:
            _require_no_dummies(inputs[list(columns)])
        # A unit of None would say that each row is meant to be one, which only the user can.
        keys |= {"name": self.name, "path": private, "columns": columns} | ({"unit": unit} if unit else {})
        budget: Keys = {"epsilon": self.epsilon, "delta": self.delta, "ledger": self.ledger}
        settings = {
            "task": task,
            "modality": "table",
            "private": keys | {"num_units": self.num_units},
            "public": sets,
            "privacy": budget,
            "split": {"test": 0},
        }
        with TemporaryDirectory() as nowhere:
            config = load_config(settings, overrides | {"output": nowhere})
        key = _key_of_fit(config, [private, *(own["path"] for own in sets.values())])
        with scratch_folder(ledger_path(config), key) as folder:
            config = load_config(settings, overrides | {"output": folder})
            try:
                release = run(config)
            except Outdated:  # What was interrupted cannot go on, so this call is a fit like any other.
                release = run(config, rerun=True)
            files = (file for file in release.rglob("*") if file.is_file())
            self._files = {file.relative_to(release).as_posix(): file.read_bytes() for file in files}
        self._network = config.model.name
        self.statement_ = json.loads(self._files[STATEMENT])
        self.n_features_in_ = len(names)
        if isinstance(X, pd.DataFrame):
            self.feature_names_in_ = np.array(names, dtype=object)
        self._names = names
        return self

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the release to a new folder: the model, which runs without mixmin, and its statement."""
        check_is_fitted(self)
        root = Path(folder)
        if root.exists() and any(root.iterdir()):
            raise InputError(f"{root} holds other files, which the statement would not cover")
        for name, content in self._files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)
        return root

    def __sklearn_clone__(self) -> Any:
        """A search clones before it fits, and the clone's `fit` cannot tell that groups were kept from it."""
        if self.unit is None and _UNIT not in (self.settings or {}) and _search_has_groups():
            routes = get_config()["enable_metadata_routing"]
            if not (routes and self.get_metadata_routing().consumes("fit", ["groups"])):
                raise PrivacyRefusal(
                    "scikit-learn keeps `groups` for its folds here, so each row would be protected and not "
                    "each person. Put the ids in X and name that column as `unit`, or call "
                    "sklearn.set_config(enable_metadata_routing=True). If each row is meant, pass "
                    f"settings={{{_UNIT!r}: None}}"
                )
        return super().__sklearn_clone__()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.non_deterministic = True
        return tags

    def _labelled(self, y: Any, taken: Sequence[str]) -> tuple[str, Keys, Keys]:
        """The task, its keys of `private`, and the columns that hold the labels."""
        raise NotImplementedError

    def _public(self, name: str, given: Any, y: Any, taken: Sequence[str]) -> pd.DataFrame:
        columns: Any = list(y.columns) if isinstance(y, pd.DataFrame) else getattr(y, "name", None)
        if isinstance(given, pd.DataFrame) and all(one in given for one in np.atleast_1d(columns)):
            given = given.drop(columns=columns), given[columns]
        if not (isinstance(given, tuple | list) and len(given) == 2):
            raise InputError(f"public[{name!r}] must be a pair (X, y), or a DataFrame that has y's column")
        return _joined(_frame(given[0]), self._labelled(given[1], taken)[2], f"the y of public[{name!r}]")

    def _predictions(self, X: Any) -> NDArray[np.float64]:
        check_is_fitted(self)
        with TemporaryDirectory() as folder:
            return predict_rows(self.save(folder) / MODEL, _frame(X, self._names), self._network)


class PrivateClassifier(ClassifierMixin, _PrivateEstimator):  # type: ignore[misc]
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

    def fit(self, X: Any, y: Any, groups: Any = None, public: Mapping[str, Any] | None = None) -> Self:
        super().fit(X, y, groups, public)
        self._is_multilabel = np.ndim(y) == 2
        self.classes_ = np.array(self.classes) if self._is_multilabel else np.unique(self._declared)
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """[rows, classes], in the order of `classes_`."""
        found = self._predictions(X)
        return np.hstack([1 - found, found]) if found.shape[1] < len(self.classes_) else found

    def predict(self, X: Any) -> NDArray[Any]:
        found = self.predict_proba(X)
        return (found > 0.5).astype(int) if self._is_multilabel else self.classes_[found.argmax(axis=1)]

    @property
    def _declared(self) -> list[Any]:
        """One class alone is the positive one, as in a config, and y then says whether a row has it."""
        assert self.classes is not None
        return [0, 1] if len(self.classes) == 1 else list(self.classes)

    def _labelled(self, y: Any, taken: Sequence[str]) -> tuple[str, Keys, Keys]:
        if self.classes is None or isinstance(self.classes, str) or not len(self.classes):
            raise InputError("declare `classes`, such as [0, 1]; reading them off y would leak")
        cells = np.asarray(y, dtype=object)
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
                raise InputError(f"y, row {unlisted[0] + 1}: {cells[unlisted[0]]!r} is not among {classes}")
            pairs = list(zip(classes, np.where(is_known, flags, np.array(None)), strict=True))
            task, columns = ("binary", dict(pairs[1:])) if len(classes) == 2 else ("multiclass", dict(pairs))
        named = {free_name(f"class {name}", taken): values for name, values in columns.items()}
        return task, {"labels": list(named), "classes": list(named)}, named


class PrivateRegressor(RegressorMixin, _PrivateEstimator):  # type: ignore[misc]
    """As `PrivateClassifier`, for a number. Without `label_range`, y's range is the public sets'."""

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
        return "regression", {"labels": name, "label_range": self.label_range}, {name: y}


def _search_has_groups() -> bool:
    """scikit-learn tells an estimator nothing of the search that it is in, so it takes the call stack."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("sklearn."):
            scopes = frame.f_locals, frame.f_locals.get("params")
            if any(isinstance(scope, Mapping) and scope.get("groups") is not None for scope in scopes):
                return True
    return False


def _require_no_dummies(inputs: pd.DataFrame) -> None:
    """Columns' names are published, and `get_dummies` makes one for each value that private rows hold.

    Its columns share a prefix and exclude each other. One that stands alone, as after `drop_first`, gives
    somebody away only if it marks next to nobody else.
    """
    families: dict[str, list[NDArray[np.bool_]]] = {}
    for name, cells in inputs.items():
        if not str(name).isdigit() and cells.dropna().isin([0, 1, True, False]).all():
            flags = cells.isin([1, True]).to_numpy()
            if 0 < flags.sum() < _FEWEST_FLAGGED:
                raise _named_by_private_rows(f"the column {name!r} of X marks next to no rows")
            for separator in _SEPARATOR.finditer(str(name)) if flags.any() else ():
                families.setdefault(str(name)[: separator.end()], []).append(flags)
    for prefix, members in families.items():
        if len(members) > 1 and np.sum(members, axis=0).max() == 1:
            raise _named_by_private_rows(f"the columns {prefix}* of X exclude each other")


def _named_by_private_rows(finding: str) -> PrivacyRefusal:
    return PrivacyRefusal(
        f"{finding}, as after get_dummies, so a name that is published may be a private row's value. Pass "
        "the column as it was, with columns={NAME: {'categories': [...]}, ...}. If the names were fixed "
        "without looking at these rows, list them in `columns`"
    )


def _key_of_fit(config: Config, tables: Sequence[pd.DataFrame]) -> str:
    """It only finds the folder. The stages' own fingerprints decide what is resumed in it."""
    places: Keys = {"output": True, "private": {"path"}, "public": {"__all__": {"path"}}}
    with explained("X or a public set has a cell that is neither a number nor text"):
        rows = [pd.util.hash_pandas_object(table, index=False).to_numpy().tobytes() for table in tables]
    return digest(json.dumps(config.model_dump(exclude=places), default=str, sort_keys=True), *rows)


def _frame(X: Any, names: Sequence[str] = ()) -> pd.DataFrame:
    """An array's columns are `names`, or x0, x1 and so on. A list's cells keep their own types."""
    if isinstance(X, pd.DataFrame):
        return X.rename(columns=str)
    cells = X if isinstance(X, np.ndarray) else np.asarray(X, dtype=object)
    if cells.ndim != 2 or (names and cells.shape[1] != len(names)):
        raise InputError(f"X must be a DataFrame or an array of [rows, {len(names) or 'columns'}]")
    return pd.DataFrame(cells, columns=list(names) or [f"x{index}" for index in range(cells.shape[1])])


def _joined(frame: pd.DataFrame, columns: Keys, what: str) -> pd.DataFrame:
    """By position, as scikit-learn pairs X and y."""
    arrays = {name: np.asarray(values, dtype=object) for name, values in columns.items()}
    if any(values.shape != (len(frame),) for values in arrays.values()):
        raise InputError(f"{what} must have one entry for each of X's {len(frame):,} rows")
    return frame.assign(**arrays)

"""What the estimators share: a fit is a run on a table, and its release is the model."""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from mixmin.config import Config, load_config
from mixmin.config.names import DESCRIPTION
from mixmin.config.sections import Model
from mixmin.errors import InputError, Outdated, PrivacyRefusal, explained
from mixmin.estimators.frames import Keys, as_frame, has_names, joined, require_no_dummies
from mixmin.models.table_predict import apply_table, load_table
from mixmin.models.table_release import activate
from mixmin.pipeline import run
from mixmin.runs.folder import MODEL, STATEMENT, ledger_path
from mixmin.runs.scratch import scratch_folder
from mixmin.storage import digest, digest_files, read_json, write_json
from mixmin.updating import begin_update

_UNIT = "private.unit"
_OWN = "estimator.json"


class PrivateEstimator(BaseEstimator):  # type: ignore[misc]
    __metadata_request__fit: ClassVar[Keys] = {"groups": True}
    _TASKS: ClassVar[tuple[str, ...]]

    def fit(self, X: Any, y: Any, groups: Any = None, public: Mapping[str, Any] | None = None) -> Self:
        """Run all stages. Each call is a new charge on the ledger, also in a search or a cross-validation,
        unless it repeats one that was interrupted.

        Args:
            groups: each row's unit id, as text or integers. A search hands them on only if it routes
                metadata, so otherwise name a column of X as `unit`.
            public: by name, a pair (X, y), or a DataFrame that has y's column.
        """
        return self._fit(X, y, groups, public, None)

    def update(self, X: Any, y: Any, groups: Any = None, public: Mapping[str, Any] | None = None) -> Self:
        """As `fit`, but from the present model, and on the units for which nothing has been spent. X may hold
        everybody, and `num_units` counts the new."""
        with TemporaryDirectory() as last:
            return self._fit(X, y, groups, public, self.save(last))

    def _fit(self, X: Any, y: Any, groups: Any, public: Mapping[str, Any] | None, last: Path | None) -> Self:
        if not self.name or self.epsilon is None or self.delta is None:
            raise InputError("give epsilon, delta and name, by which the ledger knows this data set")
        if y is None:
            raise InputError("fit requires y to be passed, but the target y is None")
        inputs = as_frame(X)
        names = [str(name) for name in inputs.columns]
        task, keys, labels = self._labelled(y, names)
        private = joined(inputs, labels, "y")
        overrides = dict(self.settings or {})
        unit = overrides.get(_UNIT, self.unit)
        if self.unit not in (None, unit) or (groups is not None and _UNIT in overrides and unit is None):
            raise InputError(f"settings has another {_UNIT} than `unit` or `groups` means; give one of them")
        if groups is not None and unit is None:
            unit = str(getattr(groups, "name", None) or "groups")
            private = joined(private, {unit: groups}, "groups")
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
        if has_names(X) and self.columns is None and "private.columns" not in overrides:
            require_no_dummies(inputs[list(columns)])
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
        with scratch_folder(ledger_path(config), digest(key, digest_files(last)) if last else key) as folder:
            config = load_config(settings, overrides | {"output": folder})
            if last:
                begin_update(config, last)
            try:
                release = run(config)
            except Outdated:  # What was interrupted cannot go on, so this call is a fit like any other.
                release = run(config, rerun=True)
            self._keep(release, config.model.name)
        self.n_features_in_ = len(names)
        self.__dict__.pop("feature_names_in_", None)
        if has_names(X):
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
        write_json(root / _OWN, {"format": 1, "columns": self._names, **self._saved()})
        return root

    @classmethod
    def load(cls, folder: str | os.PathLike[str], model: Any = None) -> Self:
        """From what `save` wrote, or from any release of a table. None of its code is run, so a network of
        your own needs its `model.name` as `model`."""
        root, loaded = Path(folder), cls()
        if not ((root / MODEL / DESCRIPTION).exists() and (root / STATEMENT).exists()):
            raise InputError(f"there is no release of mixmin's at {root}")
        described = read_json(root / MODEL / DESCRIPTION)
        if described.get("modality") != "table" or described["task"] not in cls._TASKS:
            raise InputError(f"{root} holds no {' or '.join(cls._TASKS)} model of a table")
        own = read_json(root / _OWN) if (root / _OWN).exists() else {}
        loaded._keep(root, model and Model(name=model).name)
        loaded._names = own.get("columns", [])
        if loaded._names:
            loaded.n_features_in_ = len(loaded._names)
        loaded._restore(own, described)
        return loaded

    def _keep(self, release: Path, network: str | None) -> None:
        files = (file for file in release.rglob("*") if file.is_file() and file != release / _OWN)
        self._files = {file.relative_to(release).as_posix(): file.read_bytes() for file in files}
        self._network, self.statement_ = network, json.loads(self._files[STATEMENT])

    def _saved(self) -> Keys:
        """What `_restore` needs beside the model's description."""
        return {}

    def _restore(self, saved: Keys, described: Keys) -> None:
        pass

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
        tags.input_tags.sparse = tags.input_tags.allow_nan = tags.input_tags.string = (
            tags.non_deterministic
        ) = True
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
        return joined(as_frame(given[0]), self._labelled(given[1], taken)[2], f"the y of public[{name!r}]")

    def _predictions(self, X: Any) -> NDArray[np.float64]:
        check_is_fitted(self)
        model = load_table(lambda name: self._files[f"{MODEL}/{name}"], self._network)
        return activate(
            apply_table(model, as_frame(X, self._names, type(self).__name__)).outputs, model.description
        )


def scopes_of_sklearn() -> Iterator[tuple[str, Mapping[str, Any]]]:
    """scikit-learn tells an estimator nothing of the search that it is in, so it takes the call stack."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("sklearn."):
            yield frame.f_code.co_name, frame.f_locals


def _search_has_groups() -> bool:
    scopes = (scope for _, own in scopes_of_sklearn() for scope in (own, own.get("params")))
    return any(isinstance(scope, Mapping) and scope.get("groups") is not None for scope in scopes)


def _key_of_fit(config: Config, tables: Sequence[pd.DataFrame]) -> str:
    """It only finds the folder. The stages' own fingerprints decide what is resumed in it."""
    places: Keys = {"output": True, "private": {"path"}, "public": {"__all__": {"path"}}}
    with explained("X or a public set has a cell that is neither a number nor text"):
        rows = [pd.util.hash_pandas_object(table, index=False).to_numpy().tobytes() for table in tables]
    return digest(json.dumps(config.model_dump(exclude=places), default=str, sort_keys=True), *rows)

"""A table's arms: mixmin with its defaults, DP-EBM (Nori et al., 2021), and the best without privacy."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn import ensemble, metrics

import mixmin
from experiments.league.row import DELTA, EPSILON, PARALLEL, Arms
from mixmin.config import Config
from mixmin.models.table_predict import predict_rows
from mixmin.pretrain import pretrain
from mixmin.runs.folder import MODEL, WEIGHTS
from mixmin.runs.run import Run, open_run
from mixmin.storage import read_json, remove

_FOLDS, _TAIL, _MOST_CATEGORIES = 4, 0.005, 250


@dataclass(frozen=True)
class Sites:
    private: pd.DataFrame
    public: pd.DataFrame | None
    """With the column `site`."""
    label: str
    inputs: Mapping[str, Any]
    """As `private.columns`."""
    unit: str | None = None
    task: str = "binary"
    is_test: NDArray[np.bool_] | None = None
    variants: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Other choices of columns, each by name alone."""


@dataclass(frozen=True)
class TableProblem:
    sites: Sites
    work: Path
    seed: int

    def arms(self) -> Arms:
        arms: dict[str, Callable[[], float]] = {
            "dp_ebm": self.dp_ebm,
            "mixmin": self.mixmin,
            "not_private": self.not_private,
        }
        if self.sites.public is not None:
            learns = self.sites.public["site"].nunique() > 1
            return {"public": self.public, **arms} | (
                {"parallel": lambda: self.mixmin(PARALLEL)} if learns else {}
            )
        if not any(self.sites.inputs.values()):  # DP-EBM cannot do without ranges.
            return {name: arm for name, arm in arms.items() if name != "dp_ebm"} | {
                name: partial(self.mixmin, {"private.columns": own})
                for name, own in self.sites.variants.items()
            }
        return arms | {"names alone": lambda: self.mixmin({"private.columns": list(self.sites.inputs)})}

    def mixmin(self, overrides: Mapping[str, Any] = {}) -> float:
        return self.with_weights(overrides)[0]

    def with_weights(self, overrides: Mapping[str, Any]) -> tuple[float, dict[str, float]]:
        release = mixmin.run(self._config("run", overrides), rerun=True)
        weights: dict[str, float] = next(iter(read_json(release / WEIGHTS)["weights"].values()), {})
        return self._score(self._predictions(release / MODEL)), weights

    @contextmanager
    def opened(self, changes: Mapping[str, Any]) -> Iterator[Run]:
        remove(self.work / "trial")
        self.work.mkdir(parents=True, exist_ok=True)
        self._parts[1].to_parquet(self.work / "test.parquet")
        ledger = self.work / "trial" / "ledger.sqlite"
        with open_run(self._config("trial", {"privacy.ledger": ledger, **changes})) as run:
            yield run

    def judged(self, run: Run, model: Any) -> tuple[float, float]:
        predicted = run.task.apply(
            model,
            run.task.read(run.config.private.model_copy(update={"path": str(self.work / "test.parquet")})),
        )[:, 0]
        return self._score(predicted), float(np.square(predicted - self._parts[1][self.sites.label]).mean())

    def public(self) -> float:
        """mixmin's start on the uniform mixture."""
        return self._score(self._predictions(pretrain(self._config("public", {"privacy.epsilon": 0}))))

    def dp_ebm(self) -> float:
        """It protects rows, so it gets one of each unit. A missing number is the public median."""
        from interpret import privacy

        train, test = self._parts
        if self.sites.unit:
            train = train.sample(frac=1, random_state=self.seed).drop_duplicates(self.sites.unit)
        known = self.sites.public
        bounds: dict[str, Any] = {}
        fills: dict[str, Any] = {}
        for name, declared in self.sites.inputs.items():
            if name in self._categorical:
                continue
            if known is None:
                bounds[name], fills[name] = declared["range"], np.mean(declared["range"])
            elif known[name].nunique() > 1:
                low, fills[name], high = known[name].quantile([_TAIL, 0.5, 1 - _TAIL])
                bounds[name] = (low, high) if low < high else (known[name].min(), known[name].max())

        def inputs(rows: pd.DataFrame) -> pd.DataFrame:
            numbers = {name: rows[name].fillna(fills[name]).clip(*ends) for name, ends in bounds.items()}
            return pd.DataFrame(
                numbers | {name: rows[name].map(str).astype(object) for name in self._categorical}
            )

        settings = {
            "epsilon": EPSILON,
            "delta": DELTA,
            "feature_types": ["continuous"] * len(bounds) + ["nominal"] * len(self._categorical),
            "privacy_bounds": bounds,
            "random_state": self.seed,
            "n_jobs": 1,
        }
        if self.sites.task == "regression":
            assert known is not None
            low, high = known[self.sites.label].quantile([_TAIL, 1 - _TAIL])
            model = privacy.DPExplainableBoostingRegressor(
                **settings, privacy_target_min=low, privacy_target_max=high
            )
        else:
            model = privacy.DPExplainableBoostingClassifier(**settings)
        with warnings.catch_warnings(action="ignore"):  # Of the fixed seed.
            return self._fitted(model, inputs(train), train[self.sites.label], inputs(test))

    def not_private(self) -> float:
        """Trees on a small site's own rows lose to anything that also reads the public ones."""
        return max(self._trees(), self.mixmin({"privacy.epsilon": np.inf}))

    def _trees(self) -> float:
        train, test = self._parts
        kept = [name for name in self.sites.inputs if train[name].nunique() > 1]
        common = {name: train[name].value_counts().index[:_MOST_CATEGORIES] for name in self._categorical}

        def inputs(rows: pd.DataFrame) -> pd.DataFrame:
            codes = {
                name: pd.Categorical.from_codes(own.get_indexer(rows[name]), own)
                for name, own in common.items()
            }
            return rows.assign(**codes)[kept]

        is_regression = self.sites.task == "regression"
        kind = (
            ensemble.HistGradientBoostingRegressor
            if is_regression
            else ensemble.HistGradientBoostingClassifier
        )
        model = kind(max_leaf_nodes=8, max_bins=255, random_state=self.seed)
        return self._fitted(model, inputs(train), train[self.sites.label], inputs(test))

    @cached_property
    def _categorical(self) -> list[str]:
        is_text = {name: not pd.api.types.is_numeric_dtype(own) for name, own in self.sites.private.items()}
        return [name for name, own in self.sites.inputs.items() if is_text[name] or "kind" in (own or {})]

    @cached_property
    def _parts(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Seeds take turns over the folds of the units, which are dealt within each class."""
        rows, is_test = self.sites.private, self.sites.is_test
        if is_test is None:
            units = rows[self.sites.unit] if self.sites.unit else pd.Series(rows.index, rows.index)
            strata = rows[self.sites.label].groupby(units).max() * (self.sites.task == "binary")
            shuffled = strata.sample(frac=1, random_state=self.seed // _FOLDS)
            folds = shuffled.groupby(shuffled).cumcount() % _FOLDS
            is_test = units.isin(folds.index[folds == self.seed % _FOLDS])
        return rows[~is_test], rows[is_test]

    def _config(self, folder: str, overrides: Mapping[str, Any]) -> Config:
        """Seeds share their folders, so that what rests on public data alone is fitted once."""
        sites, private, public = self.sites, self.work / "private.parquet", self.work / "public.parquet"
        self.work.mkdir(parents=True, exist_ok=True)
        self._parts[0].to_parquet(private)
        sets = {}
        if sites.public is not None:
            sites.public.to_parquet(public)
            split_by = "site" if sites.public["site"].nunique() > 1 else None
            sets["site"] = {"path": public, "split_by": split_by, "unit": sites.unit}
        labels = {"labels": sites.label, "classes": [sites.label] * (sites.task == "binary")}
        settings = {
            "task": sites.task,
            "modality": "table",
            "output": self.work / folder,
            "private": {"name": "league", "path": private, "columns": sites.inputs, "unit": sites.unit}
            | labels,
            "public": sets,
            "privacy": {"epsilon": EPSILON, "delta": DELTA, "insecure_seed": self.seed},
            "split": {"test": 0},
            "compute": {"cache": self.work / "cache"},
        }
        return mixmin.load_config(settings, {"privacy.ledger": self.work / "ledger.sqlite", **overrides})

    def _predictions(self, model: Path) -> NDArray[np.float64]:
        self._parts[1].to_parquet(self.work / "test.parquet")
        return predict_rows(model, str(self.work / "test.parquet"))[:, 0]

    def _fitted(self, model: Any, inputs: pd.DataFrame, labels: pd.Series, test: pd.DataFrame) -> float:
        model.fit(inputs, labels)
        return self._score(
            model.predict(test) if self.sites.task == "regression" else model.decision_function(test)
        )

    def _score(self, predictions: NDArray[np.float64]) -> float:
        metric = metrics.r2_score if self.sites.task == "regression" else metrics.roc_auc_score
        return float(metric(self._parts[1][self.sites.label], predictions))

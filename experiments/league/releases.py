"""The league's rows for releases as sources: merges, a further site, and monthly updates.

A release without privacy cannot be merged, so these draw real noise, and the seed deals only the patients.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import mixmin
from experiments.league.row import DELTA, EPSILON, Arms, Folders, Row
from experiments.league.tables import read
from mixmin.models.table_predict import predict_rows
from mixmin.privacy.accounting import budget_mu, gaussian_epsilon
from mixmin.storage import read_json

_SITES, _AT_A_SITE, _MONTHS, _IN_A_MONTH, _TURNS_IN = 8, 2000, 12, 1500, 5
SEEDS = 20
"""Real noise is new in each run, so it takes more of them for a mean that repeats."""
_SEPSIS, _TURNED = "sepsis_later", ("site 0", "site 1")
_HEART_COLUMNS = {
    **{
        name: {"range": ends}
        for name, ends in (("age", (25, 80)), ("trestbps", (90, 200)), ("chol", (0, 600)))
    },
    **{name: {"range": ends} for name, ends in (("thalach", (60, 200)), ("oldpeak", (0, 6)))},
    **{name: {"categories": [0, 1]} for name in ("sex", "fbs", "exang")},
    "cp": {"categories": [1, 2, 3, 4]},
    "restecg": {"categories": [0, 1, 2]},
}


class _Study:
    def __init__(self, folder: Path, label: str, columns: Any, delta: float = DELTA) -> None:
        self.folder, self._label, self._columns, self._delta = folder, label, columns, delta

    def config(
        self, name: str, output: str, rows: pd.DataFrame, epsilon: float = EPSILON, **more: Any
    ) -> dict[str, Any]:
        private = {
            "name": name,
            "path": rows,
            "unit": "patient_id",
            "labels": self._label,
            "classes": [self._label],
        }
        return {
            "task": "binary",
            "modality": "table",
            "output": self.folder / output,
            "private": private | {"columns": self._columns},
            "privacy": {"epsilon": epsilon, "delta": self._delta, "ledger": self.folder / "ledger.sqlite"},
            "split": {"test": 0},
            **more,
        }

    def sites(self, parts: Mapping[str, pd.DataFrame]) -> dict[str, Path]:
        return {name: mixmin.run(self.config(name, name, rows)) for name, rows in parts.items()}

    def risks(self, release: Path, rows: pd.DataFrame) -> np.ndarray:
        return predict_rows(release / "model", rows)[:, 0]

    def auroc(self, release: Path, rows: pd.DataFrame) -> float:
        return float(roc_auc_score(rows[self._label], self.risks(release, rows)))


@contextmanager
def _sepsis(
    folders: Folders, seed: int, sizes: Sequence[int]
) -> Iterator[tuple[_Study, list[pd.DataFrame], pd.DataFrame]]:
    """Parts of these sizes, and the other patients to test on."""
    rows = read(folders, "sepsis2019/stays").sample(frac=1, random_state=seed)
    inputs = [name for name in rows if name not in ("hospital", "patient_id", "hours_recorded", _SEPSIS)]
    ends = np.cumsum([0, *sizes])
    with TemporaryDirectory(dir=folders.work) as folder:
        parts = [rows[start:end] for start, end in pairwise(ends)]
        yield (
            _Study(
                Path(folder),
                _SEPSIS,
                inputs,
            ),
            parts,
            rows[ends[-1] :][:10_000],
        )


def _turned(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(**{_SEPSIS: 1 - rows[_SEPSIS].astype(int)})


def _as_others(rows: pd.DataFrame) -> pd.DataFrame:
    """As far as the ledger knows."""
    return rows.assign(patient_id="other " + rows["patient_id"].astype(str))


def merged_sepsis(folders: Folders, seed: int) -> dict[str, float]:
    with _sepsis(folders, seed, [_AT_A_SITE] * (_SITES + 1)) as (study, (*parts, ninth), test):
        named = {f"site {at}": rows for at, rows in enumerate(parts)}
        sites = study.sites(named)
        merged = mixmin.merge([*sites.values()], study.folder / "merged")
        turned = study.sites({f"turned {name}": _turned(_as_others(named[name])) for name in _TURNED})
        misled = sites | dict(zip(_TURNED, turned.values(), strict=True))
        further = {
            kind: mixmin.run(
                study.config(
                    "ninth", kind, ninth, public={name: {"model": str(path)} for name, path in own.items()}
                )
            )
            for kind, own in (("helped", sites), ("misled", misled))
        }
        (weights,) = read_json(further["misled"] / "weights.json")["weights"].values()
        return {
            "mixmin": study.auroc(merged, test),
            "One site alone": float(np.mean([study.auroc(one, test) for one in sites.values()])),
            "The merge's mean risk over the true one": study.risks(merged, test).mean()
            / test[_SEPSIS].mean(),
            "A ninth site, with the eight as sources": study.auroc(further["helped"], test),
            "The same, with two of the eight turned": study.auroc(further["misled"], test),
            "The weight that it gives those two": sum(weights[name] for name in _TURNED),
        }


def merged_hearts(folders: Folders, seed: int) -> dict[str, float]:
    """FLamby's protocol: its ten columns and complete rows, a third of each hospital to test on, and δ =
    1e-4."""
    rows = (
        read(folders, "heart4/heart4").dropna(subset=list(_HEART_COLUMNS)).sample(frac=1, random_state=seed)
    )
    rows = rows.assign(patient_id=rows.index, is_test=rows.groupby(["site", "disease"]).cumcount() % 3 == 0)
    with TemporaryDirectory(dir=folders.work) as folder:
        study = _Study(Path(folder), "disease", _HEART_COLUMNS, delta=1e-4)
        sites = study.sites(dict(iter(rows[~rows["is_test"]].groupby("site"))))
        merged = mixmin.merge([*sites.values()], study.folder / "merged")
        tests = [own for _, own in rows[rows["is_test"]].groupby("site")]
        return {
            "mixmin": float(
                np.mean([((study.risks(merged, own) > 0.5) == own["disease"]).mean() for own in tests])
            )
        }


def monthly(folders: Folders, seed: int) -> dict[str, float]:
    with _sepsis(folders, seed, [_IN_A_MONTH] * _MONTHS) as (study, parts, test):

        def months(name: str, own: Sequence[pd.DataFrame], last: Path | None = None) -> list[Path]:
            """Each is handed everybody so far."""
            releases = []
            for month in range(len(own)):
                config = study.config("sepsis", f"{name} {month}", pd.concat(own[: month + 1]))
                releases.append(last := mixmin.update(config, last) if last else mixmin.run(config))
            return releases

        releases = months("month", parts)
        later = [_turned(_as_others(rows)) for rows in parts[_TURNS_IN : _TURNS_IN + 3]]
        drifted = months("drifted", later, releases[_TURNS_IN - 1])
        each = gaussian_epsilon(budget_mu(EPSILON, DELTA) / math.sqrt(_MONTHS), DELTA)
        return {
            "mixmin": study.auroc(releases[-1], test),
            "The first month": study.auroc(releases[0], test),
            "The last of twelve reruns within the same total": study.auroc(
                mixmin.run(study.config("reruns", "rerun", _as_others(pd.concat(parts)), each)), test
            ),
            "The stated total ε": read_json(releases[-1] / "privacy.json")["all_runs"]["epsilon"],
            "Three months after the labels were turned": study.auroc(drifted[-1], _turned(test)),
        }


def _row(name: str, title: str, metric: str, play: Callable[[Folders, int], dict[str, float]]) -> Row:
    def arms(folders: Folders, seed: int) -> Arms:
        return {arm: partial(float, score) for arm, score in play(folders, seed).items()}

    return Row(name, title, metric, arms, seeds=SEEDS)


ROWS = [
    _row("merge-sepsis", "Sepsis, eight sites of 2,000 merged", "AUROC", merged_sepsis),
    _row("merge-heart", "Heart disease, four hospitals merged", "accuracy", merged_hearts),
    _row("monthly", "Sepsis, twelve monthly updates of 1,500", "AUROC", monthly),
]

"""The league's rows for a hospital's other studies: survival, vitals over time, and mixed inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import torch
from torch import nn

import mixmin
from experiments.harness.bench import Changes
from experiments.league.frozen import as_data, in_a_new_folder
from experiments.league.images import XRAY_FILES, all_xrays
from experiments.league.row import DELTA, EPSILON, Arms, Folders, Row
from experiments.league.tables import read
from mixmin.data.records import string_array

_FIVE_YEARS, _DIED, _HOURS = 1825, "In-hospital_death", 48
_NOT_PRIVATE: Changes = {"privacy.epsilon": np.inf}
# A clinician's usual value and spread, which owe these patients nothing.
_USUAL = {
    "BUN": (20, 20), "FiO2": (0.4, 0.2), "GCS": (12, 4), "HR": (85, 20), "MAP": (80, 15), "NIMAP": (80, 15),
    "RespRate": (18, 6), "SysABP": (120, 25), "Temp": (37, 1), "Urine": (100, 150),
}  # fmt: skip


def _evaluated(folders: Folders, seed: int, settings: Mapping[str, Any], *changes: Changes) -> dict[str, Any]:
    """On the run's own test units, which the seed chooses."""
    fixed = {
        "privacy": {"epsilon": EPSILON, "delta": DELTA, "insecure_seed": seed},
        "evaluation": {"resamples": 100, "geometry": False},
    }
    with in_a_new_folder({**settings, **fixed}, folders.work, {"private.name": "league"}, *changes) as config:
        mixmin.run(config)
        return dict(mixmin.evaluate.evaluate(config))


def survival(folders: Folders, seed: int, *, table: str, site: str | None = None) -> Arms:
    rows = read(folders, f"survival/{table}")
    inputs = [name for name in rows if name not in ("pid", "days", "event", "site")]
    private = {
        "unit": "pid",
        "columns": inputs,
        "duration": "days",
        "event": "event",
        "horizons": [_FIVE_YEARS],
    }
    settings = {
        "task": "survival",
        "modality": "table",
        "private": private | {"path": rows[rows["site"] == site] if site else rows},
        "public": {"other": {"path": rows[rows["site"] != site]}} if site else {},
    }
    ours = cache(partial(_evaluated, folders, seed, settings))

    def excess() -> float:
        own = ours()["horizons"][str(_FIVE_YEARS)]["metrics"]
        return float(own["mean_risk"]["value"] - own["observed_risk"]["value"])

    arms: dict[str, Callable[[], float]] = {
        "mixmin": lambda: ours()["c_index"],
        "not_private": lambda: _evaluated(folders, seed, settings, _NOT_PRIVATE)["c_index"],
        "The mean risk at five years, less Kaplan-Meier's": excess,
    }
    return arms | ({"public": lambda: ours()["before_finetuning"]["c_index"]} if site else {})


def _hours(folders: Folders) -> pd.DataFrame:
    return read(folders, "physionet2012/hours").merge(
        read(folders, "physionet2012/stays")[["RecordID", _DIED]]
    )


def _of_death(path: Any, modality: str, **private: Any) -> dict[str, Any]:
    own = {"path": path, "unit": "RecordID", "labels": _DIED, "classes": [_DIED]}
    return {"task": "binary", "modality": modality, "private": own | private}


def series(folders: Folders, seed: int) -> Arms:
    hours = _hours(folders)
    settings = _of_death(hours, "table", columns=list(_USUAL), series={"record": "RecordID", "time": "hour"})
    by_hand = hours.groupby(["RecordID", _DIED])[list(_USUAL)].agg(["last", "mean"])
    by_hand.columns = by_hand.columns.map(" ".join)
    summaries = _of_death(by_hand.reset_index(), "table", columns=list(by_hand))
    return {
        "mixmin": lambda: _evaluated(folders, seed, settings)["macro_auroc"],
        "not_private": lambda: _evaluated(folders, seed, settings, _NOT_PRIVATE)["macro_auroc"],
        "Each variable's last and mean value, made by hand": lambda: _evaluated(folders, seed, summaries)[
            "macro_auroc"
        ],
    }


@cache
def _as_arrays(folders: Folders) -> dict[str, np.ndarray]:
    """[stays, variables, hours]. A value holds until the next is measured."""
    hours, (centres, spreads) = _hours(folders), np.transpose([*_USUAL.values()])
    died = hours.groupby("RecordID")[_DIED].first()
    grid = hours.set_index(["RecordID", "hour"])[list(_USUAL)].reindex(
        pd.MultiIndex.from_product([died.index, range(_HOURS)])
    )
    values = ((grid.groupby(level=0).ffill() - centres) / spreads).clip(-4, 4).fillna(0).to_numpy(np.float32)
    return {
        "x": values.reshape(len(died), _HOURS, -1).swapaxes(1, 2),
        "RecordID": died.index.to_numpy(),
        _DIED: died.to_numpy(),
    }


def convolution(folders: Folders, seed: int) -> Arms:
    torch.manual_seed(seed)
    layers = (
        nn.Conv1d(len(_USUAL), 16, 5, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(2),
        nn.Flatten(),
        nn.Linear(32, 1),
    )
    settings = _of_death(_as_arrays(folders), "array") | {"model": nn.Sequential(*layers)}
    ours = cache(partial(_evaluated, folders, seed, settings))

    def level() -> float:
        predicted, observed = np.mean(ours()["classes"][_DIED]["calibration"], axis=0)[:2]
        return float(predicted / observed)

    return {"mixmin": lambda: ours()["macro_auroc"], "The mean risk over the true one": level}


def xrays_with_columns(folders: Folders, seed: int) -> Arms:
    about = pd.concat(
        pq.read_table(folders.file(name), columns=["age", "sex"]).to_pandas() for name in XRAY_FILES
    )
    records = replace(
        all_xrays(folders), attributes={name: string_array(list(map(str, about[name]))) for name in about}
    )
    common = np.argsort(-records.labels.sum(axis=0))[:4]
    findings = replace(
        records, labels=records.labels[:, common], label_names=tuple(records.label_names[at] for at in common)
    )
    # Dealt anew, so that the image says nothing of it.
    ages = np.random.default_rng(0).permutation(about["age"].to_numpy())
    dealt = records.attributes | {"age": string_array(list(map(str, ages)))}
    by_age = replace(
        records, labels=(ages[:, None] > 55).astype(np.int8), label_names=("old",), attributes=dealt
    )

    def score(own: Any, columns: list[str]) -> float:
        private = as_data(own, folders.work) | {"classes": own.label_names, "columns": columns}
        return float(
            _evaluated(folders, seed, {"task": "multilabel", "modality": "array", "private": private})[
                "macro_auroc"
            ]
        )

    return {
        "mixmin": partial(score, findings, ["age", "sex"]),
        "Without the columns": partial(score, findings, []),
        "A label that only a column tells": partial(score, by_age, ["age", "sex"]),
    }


ROWS = [
    Row(
        "survival-gbsg",
        "Breast cancer, GBSG from Rotterdam",
        "C-index",
        partial(survival, table="breast", site="gbsg"),
        seeds=10,
    ),
    Row(
        "survival-rotterdam",
        "Breast cancer, Rotterdam from GBSG",
        "C-index",
        partial(survival, table="breast", site="rotterdam"),
        seeds=10,
    ),
    Row(
        "survival-flchain",
        "Free light chains, no public set",
        "C-index",
        partial(survival, table="flchain"),
        seeds=10,
    ),
    Row("series", "PhysioNet 2012, hourly rows", "AUROC", series),
    Row("conv1d", "PhysioNet 2012, a Conv1d on arrays", "AUROC", convolution),
    Row("xrays-columns", "X-rays with age and sex, no public set", "AUROC", xrays_with_columns),
]

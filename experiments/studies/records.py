"""Published records beside mixmin, each on its own protocol, from the shortest config and untuned."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from sklearn.model_selection import KFold

import mixmin
from experiments.harness.bench import add_bench_options
from experiments.harness.datasets.fashion import CLASS_NAMES, add_fashion_option, as_file, read_fashion
from experiments.harness.markdown import table
from experiments.harness.results import Results, stored_results, study_parser, write_results
from experiments.league.head_arms import Problem
from experiments.league.images import LAST_WIDTH, as_records, encoded, resnet
from experiments.league.releases import merged_hearts
from experiments.league.row import Folders
from experiments.league.tables import read
from mixmin.progress import quietly
from mixmin.runs.folder import MODEL

_S_BDT, _DELTA, _FOLDS = "S-BDT, tuned (Kirschte et al.)", 5e-8, 5


class Record(NamedTuple):
    task: str
    epsilon: float
    published: float
    work: str
    model: str
    scores: Callable[[Folders, float], list[float]]


def _folds(folders: Folders, epsilon: float, *, name: str) -> list[float]:
    """As in S-BDT, the columns' ranges and categories are taken as public."""
    rows = read(folders, f"{name}/{name}")
    rows = rows[rows.pop("split") == "train"].dropna() if "split" in (rows := rows.copy()) else rows
    y, scores = rows.pop("income_over_50k" if name == "adult" else "rings"), []
    columns = {
        column: {"range": [float(own.min()), float(own.max())]}
        if own.dtype.kind in "if"
        else {"categories": sorted(set(own))}
        for column, own in rows.items()
    }
    for fold, (train, test) in enumerate(KFold(_FOLDS, shuffle=True, random_state=0).split(rows)):
        with TemporaryDirectory() as scratch:
            given: dict[str, Any] = {
                "epsilon": epsilon,
                "delta": _DELTA,
                "name": name,
                "columns": columns,
                "num_units": len(train),
            }
            given |= {"ledger": Path(scratch, "ledger.sqlite"), "settings": {"privacy.insecure_seed": fold}}
            model = (
                mixmin.PrivateClassifier(classes=[0, 1], **given)
                if name == "adult"
                else mixmin.PrivateRegressor(label_range=(1, 29), **given)
            )
            model.fit(rows.iloc[train], y.iloc[train])
        X, truth = rows.iloc[test], y.iloc[test]
        scores.append(
            roc_auc_score(truth, model.predict_proba(X)[:, 1])
            if name == "adult"
            else root_mean_squared_error(truth, model.predict(X))
        )
    return scores


def _hearts(folders: Folders, epsilon: float) -> list[float]:
    return [merged_hearts(folders, seed)["mixmin"] for seed in range(_FOLDS)]


def _fashion(folders: Folders, epsilon: float) -> list[float]:
    train, test = read_fashion("train", folders.fashion), read_fashion("t10k", folders.fashion)
    pixels, classes = (np.concatenate(parts) for parts in zip(train, test, strict=True))
    store = encoded(folders.work, list(map(as_file, pixels)), resnet(64))
    records = as_records(store, classes[:, None] == np.arange(len(CLASS_NAMES)), CLASS_NAMES)
    parts = records.select(records.rows < len(train[0])), records.select(records.rows >= len(train[0]))
    problem = Problem("multiclass", *parts, None, None, LAST_WIDTH, folders.work, 0)
    return [100 * problem.mixmin({"privacy.epsilon": epsilon})[MODEL]]


_ADULT, _ABALONE = (partial(_folds, name=name) for name in ("adult", "abalone"))
RECORDS = [
    *(
        Record("Adult, AUROC", *own, _S_BDT, "additive", _ADULT)
        for own in ((0.03, 0.849), (0.1, 0.876), (0.5, 0.893))
    ),
    *(
        Record("Abalone, RMSE (lower is better)", *own, _S_BDT, "additive", _ABALONE)
        for own in ((0.1, 2.754), (0.5, 2.582))
    ),
    Record(
        "Heart disease, accuracy", 1, 0.685, "FLamby's federated DP example", "four releases, merged", _hearts
    ),
    *(
        Record("Fashion-MNIST, accuracy in %", *own, "a head on an ImageNet ResNet-18", _fashion)
        for own in (
            (1, 87.8, "DP-KFC, no public data"),
            (3, 89.7, "ScatterNet (Tramèr and Boneh), no public data"),
        )
    ),
]


def main(argv: list[str]) -> None:
    parser = study_parser("records", __doc__)
    parser.add_argument("--data", type=Path, help="the folder of data sets; see experiments/README.md")
    parser.add_argument("--tasks", nargs="+", default=[""], help="run only those whose names start so")
    add_fashion_option(parser)
    add_bench_options(parser)
    options = parser.parse_args(argv)
    folders, found = (
        Folders(options.data, options.fashion, options.work.absolute()),
        stored_results("records", options).get("ours", {}),
    )
    for record in (one for one in RECORDS if one.task.startswith(tuple(options.tasks))):
        started = time.process_time()
        with quietly():
            scores = record.scores(folders, record.epsilon)
        seconds = round((time.process_time() - started) / len(scores), 1)
        found[f"{record.task} {record.epsilon}"] = {
            "scores": np.round(scores, 4).tolist(),
            "seconds": seconds,
        }
        write_results("records", options, {"ours": found})
    print(tables({"ours": found})["records"])


def tables(results: Results) -> dict[str, str]:
    lines = []
    for one in RECORDS:
        if own := results["ours"].get(f"{one.task} {one.epsilon}"):
            ours = f"{np.mean(own['scores']):.{1 if one.published > 10 else 3}f}"
            lines.append(
                [
                    one.task,
                    f"{one.epsilon:g}",
                    f"{one.published:g}",
                    one.work,
                    ours,
                    f"{one.model}, {own['seconds']:.0f} s",
                ]
            )
    return {
        "records": table(["Task", "ε", "Published", "By", "mixmin", "Model, and CPU time of a run"], lines)
    }

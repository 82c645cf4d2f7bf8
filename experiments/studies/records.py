"""Published records beside mixmin, each on its own protocol, from the shortest config and untuned."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from sklearn.model_selection import KFold

import mixmin
from experiments.harness.bench import add_bench_options
from experiments.harness.datasets.fashion import CLASS_NAMES, add_fashion_option, as_file, read_fashion
from experiments.harness.markdown import table
from experiments.harness.results import Results, stored_results, study_parser, write_results
from experiments.league.head_arms import Problem
from experiments.league.images import as_records, encoded, resnet
from experiments.league.releases import SEEDS, merged_hearts
from experiments.league.row import Folders
from experiments.league.tables import read
from experiments.league.text import WITH_WORDS, phrases
from mixmin.config.sections import Model
from mixmin.progress import quietly
from mixmin.runs.folder import MODEL

_S_BDT, _DELTA, _FOLDS = "S-BDT, tuned (Kirschte et al.)", 5e-8, 5
_RUNS = 3
_DINO = Model(name="facebook/dinov2-small", image_size=112, readout="stages")
_ROBERTA = WITH_WORDS.model_copy(update={"name": "FacebookAI/roberta-base"})

_Images = tuple[list[bytes], list[str]]


class Record(NamedTuple):
    task: str
    epsilon: float
    published: float
    work: str
    model: str
    scores: Callable[[Folders, float], list[float]]
    features: Callable[[Folders], object] = lambda _: None
    """Computes what all runs share."""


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
    return [merged_hearts(folders, seed)["mixmin"] for seed in range(SEEDS)]


def _images(folders: Folders, spec: Model, train: _Images, test: _Images) -> Problem:
    files, classes = [*train[0], *test[0]], np.array([*train[1], *test[1]])
    store, names = encoded(folders.work, files, spec), sorted(set(classes.tolist()))
    records = as_records(store, classes[:, None] == names, names)
    parts = (records.select((records.rows < len(train[0])) == side) for side in (True, False))
    return Problem("multiclass", next(parts), next(parts), None, None, store.shape[1], folders.work, 0)


@cache
def _fashion(folders: Folders) -> Problem:
    def part(name: Literal["train", "t10k"]) -> _Images:
        pixels, classes = read_fashion(name, folders.fashion)
        return list(map(as_file, pixels)), [CLASS_NAMES[one] for one in classes]

    return _images(folders, resnet(112), part("train"), part("t10k"))


@cache
def _cifar(folders: Folders) -> Problem:
    def part(name: str) -> _Images:
        files = folders.cifar_files(name)
        return [file.read_bytes() for file in files], [file.parent.name for file in files]

    with torch.autocast("cpu", torch.bfloat16):
        return _images(folders, _DINO, part("train"), part("test"))


@cache
def _sst2(folders: Folders) -> Problem:
    with torch.autocast("cpu", torch.bfloat16):
        return phrases(folders, _ROBERTA, 0, size=None)


def _on_features(problem: Callable[[Folders], Problem], folders: Folders, epsilon: float) -> list[float]:
    """At δ = 1e-5, or 1/N where that is less."""
    own = problem(folders)
    budget = {"privacy.epsilon": epsilon, "privacy.delta": min(1e-5, 1 / len(own.train))}
    return [100 * replace(own, seed=seed).mixmin(budget)[MODEL] for seed in range(_RUNS)]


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
        Record(task, *own, model, partial(_on_features, problem), problem)
        for task, model, problem, records in (
            (
                "Fashion-MNIST, accuracy in %",
                "a head on an ImageNet ResNet-18 at 112 px",
                _fashion,
                [
                    (1, 87.8, "DP-KFC, no public data"),
                    (3, 89.7, "ScatterNet (Tramèr and Boneh), no public data"),
                ],
            ),
            (
                "CIFAR-10, accuracy in %",
                "a head on DINOv2-S at 112 px, in bf16",
                _cifar,
                [
                    (1, 96.7, "all of a ViT of up to 300M parameters (Bu et al.)"),
                    (2, 92.4, "a head on ImageNet features (Tramèr and Boneh)"),
                ],
            ),
            (
                "SST-2, accuracy in %",
                "a head on RoBERTa-base in bf16, from label words",
                _sst2,
                [(3, 91.9, "all of RoBERTa-base, from label words (Li et al.)")],
            ),
        )
        for own in records
    ),
]


def main(argv: list[str]) -> None:
    parser = study_parser("records", __doc__)
    parser.add_argument("--data", type=Path, help="the folder of data sets; see experiments/README.md")
    parser.add_argument("--tasks", nargs="+", default=[""], help="run only those whose names start so")
    parser.add_argument("--cifar", type=Path, help="the folder of CIFAR-10, with PART/CLASS/*.png")
    add_fashion_option(parser)
    add_bench_options(parser)
    options = parser.parse_args(argv)
    folders = Folders(options.data, options.fashion, options.work.absolute(), options.cifar)
    results = {part: stored_results("records", options).get(part, {}) for part in ("ours", "features")}
    found, features = results.values()
    for record in (one for one in RECORDS if one.task.startswith(tuple(options.tasks))):
        started = time.process_time()
        record.features(folders)
        # They may have come from the cache.
        features[record.task] = max(features.get(record.task, 0), round(time.process_time() - started))
        started = time.process_time()
        with quietly():
            scores = record.scores(folders, record.epsilon)
        seconds = round((time.process_time() - started) / len(scores), 1)
        found[f"{record.task} {record.epsilon}"] = {
            "scores": np.round(scores, 4).tolist(),
            "seconds": seconds,
        }
        write_results("records", options, results)
    print(tables(results)["records"])


def tables(results: Results) -> dict[str, str]:
    lines = []
    for one in RECORDS:
        if own := results["ours"].get(f"{one.task} {one.epsilon}"):
            ours = f"{np.mean(own['scores']):.{1 if one.published > 10 else 3}f}"
            shared = results["features"].get(one.task)
            lines.append(
                [
                    one.task,
                    f"{one.epsilon:g}",
                    f"{one.published:g}",
                    one.work,
                    ours,
                    f"{one.model}, {own['seconds']:.1f} s"
                    + (f" after {shared / 60:.0f} min for the features" if shared else ""),
                ]
            )
    return {
        "records": table(["Task", "ε", "Published", "By", "mixmin", "Model, and CPU time of a run"], lines)
    }

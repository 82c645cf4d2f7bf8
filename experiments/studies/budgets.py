"""Fashion-MNIST's ten classes with no public set, from ε = 0.1 to ∞, with nothing tuned."""

from __future__ import annotations

import argparse
import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from experiments.harness.bench import Bench, Changes, Figures, add_bench_options, model_of, seeded, varied
from experiments.harness.datasets.fashion import CLASS_NAMES, add_fashion_option, as_file, read_fashion
from experiments.harness.markdown import plain, table
from experiments.harness.paired import mean
from experiments.harness.results import Results, stored_results, study_parser, write_results
from mixmin.config.schema import Config
from mixmin.runs.run import Run

EPSILONS = (0.1, 1.0, 4.0, math.inf)

_RECORDS, _QUICK_RECORDS, _BINS = 2000, 60, 15
_SMALL: Changes = {
    "model": {"name": "test_resnet.r160_in1k", "image_size": 32},
    "compute.physical_batch_size": 128,
}
_ARMS: dict[str, Changes] = {
    "resnet": {"model": {"name": "resnet18.a1_in1k", "image_size": 64, "readout": "stages"}},
    "efficientnet": {"model": {"name": "efficientnet_b0.ra_in1k", "image_size": 32}},
    "densenet": {"model": {"name": "densenet121.ra_in1k", "image_size": 32}},
    "small": _SMALL,
    "small-lora": {**_SMALL, "finetune": {"method": "lora", "sample_rate": 0.1}},
    "small-full": {**_SMALL, "finetune": {"method": "full", "sample_rate": 0.1}},
}
_QUICK: Changes = {"model": {"name": "resnet9", "image_size": 8, "args": {"width": 4}}, "finetune.steps": 2}


def main(argv: list[str]) -> None:
    parser = study_parser("budgets", __doc__)
    add_bench_options(parser)
    add_fashion_option(parser)
    parser.add_argument(
        "--arms", nargs="+", choices=_ARMS, default=list(_ARMS), help="these replace their stored rows"
    )
    options = parser.parse_args(argv)
    bench, base, rows = Bench(options.work), _config(options), []
    for arm in options.arms:
        for epsilon in EPSILONS:
            config = varied(base, _ARMS[arm], {"privacy.epsilon": epsilon}, _QUICK if options.quick else {})
            seeds = range(options.seeds or 1)
            runs = [bench.run(varied(config, seeded(seed), {"seed": 0}), _judge) for seed in seeds]
            what = {"model": config.model.name, "method": config.finetune.method or "head"}
            figures = {name: [run[name] for run in runs] for name in ("accuracy", "ece")}
            rows.append(what | {"pixels": config.model.image_size, "epsilon": f"{epsilon:g}"} | figures)
            print(rows[-1], flush=True)
    ran = {(row["model"], row["method"]) for row in rows}
    stored = stored_results("budgets", options).get("rows", [])
    rows = [row for row in stored if (row["model"], row["method"]) not in ran] + rows
    print(*tables({"rows": rows}).values(), write_results("budgets", options, {"rows": rows}), sep="\n")


def tables(results: Results) -> dict[str, str]:
    cells: dict[tuple[str, ...], list[str]] = {}
    for row in results["rows"]:
        own = cells.setdefault((f"`{row['model']}`", row["pixels"], f"`{row['method']}`"), [])
        own.append(f"{plain(mean(row['accuracy']))} ({plain(mean(row['ece']))})")
    header = ["Model", "Pixels", "Method", *(f"ε = {one:g}".replace("inf", "∞") for one in EPSILONS)]
    return {"budgets": table(header, ([*what, *own] for what, own in cells.items()))}


def _config(options: argparse.Namespace) -> Config:
    """The first records of the training file, and as many of the test file."""
    size, rows = _QUICK_RECORDS if options.quick else _RECORDS, []
    for part in ("train", "t10k"):
        pixels, classes = read_fashion(part, options.fashion)
        for image, label in zip(pixels[:size], classes, strict=False):
            rows.append({"image": as_file(image), "labels": CLASS_NAMES[label], "part": part})
    path = Path(options.work, f"fashion-{size}.parquet").absolute()
    pq.write_table(pa.Table.from_pylist(rows), path)
    private = {"name": "fashion", "path": str(path), "classes": CLASS_NAMES, "num_units": size}
    settings = {
        "task": "multiclass",
        "output": "run",
        "privacy": {"epsilon": 1, "delta": 1e-5},
        "model": _SMALL["model"],
    }
    return Config.model_validate(settings | {"private": private | {"test": {"where": {"part": "t10k"}}}})


def _judge(run: Run) -> Figures:
    """The ECE is that of the likeliest class, in bins of equal width."""
    records = run.test_records()
    probabilities = run.task.apply(model_of(run), records)
    confidence, is_right = probabilities.max(axis=1), probabilities.argmax(1) == records.labels.argmax(1)
    gaps = np.bincount(np.minimum(confidence * _BINS, _BINS - 1).astype(int), confidence - is_right)
    return {"accuracy": float(is_right.mean()), "ece": round(float(np.abs(gaps).sum()) / len(records), 4)}

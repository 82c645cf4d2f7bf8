"""Time each public interface at two sizes, beside a peer or a baseline, by the CPU time of one thread."""

from __future__ import annotations

import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

import mixmin
from experiments.harness.markdown import table as markdown_table
from experiments.harness.results import Results, Row, study_parser, write_results
from mixmin.config.sections import Model
from mixmin.models.families import initial_classifier
from mixmin.progress import quietly
from mixmin.runs.run import open_run

Line = tuple[str, str, float, str, float]
"""The job, its size, our seconds, what it is held against, and that one's seconds."""

_BUDGET: dict[str, Any] = {"epsilon": 1, "delta": 1e-6}
_names = map("set {}".format, count())


def main(argv: list[str]) -> None:
    options = study_parser("interfaces", __doc__).parse_args(argv)
    torch.set_num_threads(1)
    lines: list[Line] = []
    with TemporaryDirectory() as name, quietly(), warnings.catch_warnings(action="ignore"):
        os.environ["MIXMIN_LEDGER"], os.environ["MIXMIN_CACHE"] = f"{name}/ledger.sqlite", f"{name}/cache"
        for part in (steps, estimators, commands, features):
            lines += part(Path(name), options.quick)
    keys = ("job", "size", "seconds", "beside", "its_seconds")
    figures = {"rows": [dict(zip(keys, line, strict=True)) for line in lines]}
    write_results("interfaces", options, figures)
    print(table(figures))


def table(results: Results) -> str:
    def shown(seconds: float) -> str:
        return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"

    def cells(row: Row) -> list[str]:
        return [row["size"], f"{shown(row['seconds'])} ({row['seconds'] / row['its_seconds']:.2f})"]

    by_job = {
        row["job"]: [one for one in results["rows"] if one["job"] == row["job"]] for row in results["rows"]
    }
    lines = ([job, rows[0]["beside"], *cells(rows[0]), *cells(rows[-1])] for job, rows in by_job.items())
    return markdown_table(["Job", "Beside it", "Small", "Time", "Large", "Time"], lines)


def _seconds(work: Callable[[], object], repeats: int = 1) -> float:
    def once() -> float:
        started = time.process_time() + os.times().children_user + os.times().children_system
        work()
        return time.process_time() + os.times().children_user + os.times().children_system - started

    return median(once() for _ in range(repeats))


class _Recurrent(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer, self.head = layer, nn.Linear(16, 2)

    def forward(self, x: torch.Tensor) -> Any:
        return self.head(self.layer(x)[0][:, -1])


def steps(folder: Path, quick: bool) -> Iterator[Line]:
    from opacus import GradSampleModule, layers
    from opacus.optimizers import DPOptimizer

    def mlp() -> nn.Module:
        return nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 2))

    def loss(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch["x"]), batch["y"], reduction="none")

    def of_ours(model: nn.Module, batch: dict[str, torch.Tensor]) -> float:
        plain = torch.optim.SGD(model.parameters(), 0.01)
        loop = iter(
            mixmin.DPSGD(
                model, loss, batch, **_BUDGET, steps=12, sample_rate=1, name=next(_names), rerun=True
            )
        )
        return _seconds(lambda: (next(loop), plain.step()), 11)

    def of_opacus(model: nn.Module, batch: dict[str, torch.Tensor]) -> float:
        wrapped, plain = GradSampleModule(model), torch.optim.SGD(model.parameters(), 0.01)
        own = DPOptimizer(plain, noise_multiplier=1, max_grad_norm=1, expected_batch_size=len(batch["y"]))
        return _seconds(lambda: (own.zero_grad(), loss(wrapped, batch).mean().backward(), own.step()), 11)

    pairs = {"GRU": (nn.GRU, layers.DPGRU), "LSTM": (nn.LSTM, layers.DPLSTM)}
    for size in (32,) if quick else (200, 2000):
        batch = {"x": torch.randn(size, 10), "y": torch.randint(2, (size,))}
        yield (
            "A `DPSGD` step of a small MLP",
            f"{size:,} records",
            of_ours(mlp(), batch),
            "Opacus",
            of_opacus(mlp(), batch),
        )
        for name, kinds in pairs.items():
            batch["x"] = torch.randn(size, 48, 10)
            ours, theirs = (_Recurrent(kind(10, 16, batch_first=True)) for kind in kinds)
            yield (
                f"A `DPSGD` step of `nn.{name}`",
                f"{size:,} records",
                of_ours(ours, batch),
                "Opacus's own layer",
                of_opacus(theirs, batch),
            )


def _rows(size: int, seed: int = 0) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.normal(size=(size, 10)).round(3)).add_prefix("x")
    return rows.assign(
        id=np.arange(size) + seed * size,
        y=(rows["x0"] + rng.normal(size=size) > 0) * 1,
        days=rng.exponential(500, size).round(),
    )


def estimators(folder: Path, quick: bool) -> Iterator[Line]:
    from interpret.privacy import DPExplainableBoostingClassifier
    from sklearn.ensemble import HistGradientBoostingClassifier

    for size in (300,) if quick else (1000, 5000, 50_000):
        rows = _rows(size, size)
        X, y, sized = rows.filter(like="x"), rows["y"], f"{size:,} rows"
        ranges = dict.fromkeys(X, (-4, 4))
        ours = mixmin.PrivateClassifier(
            **_BUDGET,
            name="estimators",
            classes=[0, 1],
            columns={name: {"range": own} for name, own in ranges.items()},
        )
        peer = DPExplainableBoostingClassifier(
            **_BUDGET, feature_types=["continuous"] * 10, privacy_bounds=ranges, n_jobs=1
        )
        survival = mixmin.PrivateSurvival(**_BUDGET, name="estimators", horizons=[365])
        trees = HistGradientBoostingClassifier().fit(X, y)
        fit, its_fit = (_seconds(partial(one.fit, X, y)) for one in (ours, peer))
        predicted, its_predicted = (_seconds(partial(one.predict_proba, X), 5) for one in (ours, trees))
        if size != 1000:  # That one pays for the imports.
            yield "`PrivateClassifier.fit`", sized, fit, "DP-EBM", its_fit
            yield "`predict_proba`", sized, predicted, "boosted trees", its_predicted
            yield (
                "`PrivateSurvival.fit`, by names alone",
                sized,
                _seconds(partial(survival.fit, X, rows[["days", "y"]])),
                "the classifier's",
                fit,
            )


def commands(folder: Path, quick: bool) -> Iterator[Line]:
    def python(*words: object) -> float:
        return _seconds(
            partial(subprocess.run, [sys.executable, *map(str, words)], check=True, capture_output=True)
        )

    def config(size: int, seed: int) -> dict[str, Any]:
        private = {
            "name": f"rows {size}",
            "path": _rows(size, seed),
            "unit": "id",
            "labels": "y",
            "classes": ["y"],
            "columns": [f"x{at}" for at in range(10)],
        }
        return {
            "task": "binary",
            "modality": "table",
            "output": folder / f"{size}-{seed}",
            "private": private,
            "privacy": _BUDGET,
        }

    torch_alone = python("-c", "import torch")
    for size in (300,) if quick else (5000, 50_000):
        first, second, sized = config(size, 1), config(size, 2), f"{size:,} rows"
        run = _seconds(partial(mixmin.run, first))
        yield (
            "`update`",
            sized,
            _seconds(partial(mixmin.update, second, first["output"])),
            "the first run",
            run,
        )
        releases = [own["output"] / "release" for own in (first, second)]
        yield (
            "`merge` of two",
            sized,
            _seconds(partial(mixmin.merge, releases, folder / f"merged-{size}")),
            "one run",
            run,
        )
        yield "`report`", sized, _seconds(partial(mixmin.report.report, first)), "the run", run
        _rows(size).to_csv(folder / "new.csv", index=False)
        words = {
            "predict": ["--model", releases[0], folder / "new.csv"],
            "export": ["--model", releases[0], "--out", folder / f"copy-{size}"],
            "budget": [],
        }
        for name, own in words.items():
            yield (
                f"`mixmin {name}`, from the start of Python",
                sized,
                python("-m", "mixmin", name, *own),
                "`import torch`",
                torch_alone,
            )


def features(folder: Path, quick: bool) -> Iterator[Line]:
    """From decoded images to cached features."""
    spec = Model(name="resnet18", image_size=32 if quick else 128)
    plain = initial_classifier(spec, None, ("a",)).network.eval().to(memory_format=torch.channels_last)
    for size in (32,) if quick else (64, 640):
        pixels = np.random.default_rng(size).integers(256, size=(size, 32, 32, 3), dtype=np.uint8)
        private = {
            "name": "images",
            "path": pd.DataFrame({"image": list(pixels), "label": "a"}),
            "classes": ["a"],
        }
        settings = {
            "task": "binary",
            "output": folder / f"images-{size}",
            "private": private,
            "privacy": _BUDGET,
            "model": spec.model_dump(exclude_unset=True),
        }
        with open_run(settings) as run, torch.inference_mode():
            records, model = run.private_data.records, run.task.initial_model()
            batches = (
                torch.from_numpy(records.store[records.rows])
                .float()
                .contiguous(memory_format=torch.channels_last)
                .split(32)
            )
            loop = _seconds(partial(lambda own: [*map(plain, own)], batches))
            with torch.inference_mode(False):
                yield (
                    "Frozen features of a ResNet-18",
                    f"{size} images",
                    _seconds(partial(run.task.embed, model, records)),
                    "a plain loop",
                    loop,
                )

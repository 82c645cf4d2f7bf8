"""Where to start DP finetuning on five X-ray findings: starts × ε × method, with subgroups and geometry.

A private head is cheap, so it gets many seeds. Full and LoRA finetuning get one seed and a short schedule,
and their intervals come from resampling the test patients.
"""

from __future__ import annotations

import itertools
import math
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import mixmin
from experiments.harness.bench import Bench, Changes, Figures, seeded, varied
from experiments.harness.datasets.xrays import (
    FINDINGS,
    TINY_MODEL,
    only_nih,
    random_start,
    starting_from,
    trained_on_public_xrays,
    xray_config,
    xray_parser,
)
from experiments.harness.paired import Interval, mean, rounded, summary
from experiments.harness.report import report
from experiments.studies.starts_tables import plot, tables
from mixmin.config.schema import Config, Model
from mixmin.evaluate import evaluate
from mixmin.evaluation import Estimate
from mixmin.evaluation.stored import read_evaluation
from mixmin.runs.folder import MODEL
from mixmin.runs.run import Run
from mixmin.storage import cached
from mixmin.tasks.supervised.task import SupervisedTask

_PIXELS, _DINO_PIXELS = 48, 56
_PUBLIC_STEPS, _PUBLIC_EPSILON = 150, 8.0
_EPSILONS = (1.0, 3.0, 9.0, math.inf)
_SEEDS = 5
_SHORT: Changes = {"finetune.steps": 10, "finetune.sample_rate": 0.1}
_METHODS: dict[str, Changes] = {
    "head": {"finetune.method": "head"},
    "lora": {"finetune.method": "lora"},
    "full": {"finetune.method": "full"},
    "full_refit": {"finetune.method": "full", "finetune.refit_share": 0.5},
}
# This moves no weight, and starts a new head's biases at the public rates, as any pretraining does.
_BASE_RATES: Changes = {"pretrain": {"method": "head", "steps": 1, "learning_rate": 1e-12}}

Cell = tuple[str, float, str]
_CELLS: tuple[Cell, ...] = (
    *itertools.product(("imagenet", "xrays"), (1.0,), _METHODS),
    *itertools.product(("imagenet", "xrays"), (9.0,), ("head", "lora", "full")),
    *itertools.product(("imagenet",), (math.inf,), ("head", "full")),
    *itertools.product(("random", "xrays_dp", "self_supervised"), (1.0,), ("head", "lora", "full")),
)
_QUICK_CELLS: tuple[Cell, ...] = tuple(itertools.product(("xrays",), (1.0,), _METHODS))


def main(argv: list[str]) -> None:
    parser = xray_parser("starts", __doc__)
    parser.add_argument("--cells", type=int, help=f"only the first of the {len(_CELLS)} one-seed runs")
    parser.add_argument("--epsilons", type=float, nargs="+", metavar="E", help="the heads' budgets")
    options = parser.parse_args(argv)
    bench, quick = Bench(options.work), options.quick
    base = xray_config(options, bench)
    base = varied(base, only_nih(base), {"private.classes": FINDINGS, "mixture.method": "fixed"})
    starts = {name: varied(base, _BASE_RATES, start) for name, start in _starts(bench, base, quick=quick)}
    seeds = range(options.seeds or (1 if quick else _SEEDS))
    cells = _QUICK_CELLS if quick else _CELLS[: options.cells]
    epsilons = options.epsilons or (_EPSILONS[:1] if quick else _EPSILONS)
    figures = {
        "heads": list(_heads(bench, starts, epsilons, seeds)),
        "methods": list(_methods(bench, starts, cells, {} if quick else _SHORT)),
    }
    report("starts", options, figures, tables, plot)


def _starts(bench: Bench, base: Config, *, quick: bool) -> Iterator[tuple[str, Changes]]:
    untrained = TINY_MODEL if quick else Model(name="resnet18", image_size=_PIXELS)
    yield "random", random_start(bench, base, untrained)
    if not quick:
        base = varied(base, {"model.image_size": _PIXELS})
    yield "imagenet", {"model": base.model.model_dump()}
    if not quick:
        yield "self_supervised", starting_from("facebook/dinov2-small", _DINO_PIXELS)
    yield "xrays_dp", _trained_privately(bench, varied(base, _BASE_RATES, {} if quick else _SHORT))
    yield "xrays", trained_on_public_xrays(bench, base, 2 if quick else _PUBLIC_STEPS)


def _trained_privately(bench: Bench, config: Config) -> Changes:
    """Nine in ten of the public patients stand for another hospital's private ones."""
    with bench.open(varied(config, seeded(0))) as run:
        assert isinstance(run.task, SupervisedTask)
        patients = run.task.public.pools[0].units()[0]
    public, unit = patients[::10], config.private.unit
    elsewhere = {
        "public.nih.where": {unit: public},
        "private.where": {unit: sorted(set(patients) - set(public))},
        "private.name": "another-hospital",
        "private.path": config.public["nih"].path,
        "private.num_units": len(patients) - len(public),
        "privacy.epsilon": _PUBLIC_EPSILON,
        "split.test": 0,
        "finetune.sample_rate": max(config.finetune.sample_rate, 0.25),
    }

    def train(run: Run) -> Figures:
        def keep(folder: Path) -> None:
            shutil.copytree(mixmin.run(run.config) / MODEL, folder, dirs_exist_ok=True)

        return {"folder": cached(bench.folder / "starts" / run.config.output.name, keep).name}

    kept = bench.once(varied(config, elsewhere, _METHODS["full_refit"], seeded(0)), "start", train)
    return starting_from(bench.folder / "starts" / kept["folder"], config.model.image_size)


def _heads(
    bench: Bench, starts: dict[str, Config], epsilons: Sequence[float], seeds: range
) -> Iterator[Figures]:
    lightly = {"evaluation": {"subgroups": ["sex", "age"], "geometry": False, "resamples": 100}}
    for epsilon in epsilons:
        runs = {
            name: [
                bench.run(varied(config, lightly, seeded(seed), {"privacy.epsilon": epsilon}), _evaluated)
                for seed in seeds
            ]
            for name, config in starts.items()
        }
        scores = {name: [figures["score"] for figures in by_seed] for name, by_seed in runs.items()}
        print(
            f"heads, ε = {epsilon:g}:", {name: mean(by_seed) for name, by_seed in scores.items()}, flush=True
        )
        for name, by_seed in runs.items():
            yield (
                {"start": name, "epsilon": rounded(epsilon)}
                | summary(scores[name], imagenet=scores["imagenet"])
                | {part: _means([figures[part] for figures in by_seed]) for part in ("metrics", "subgroups")}
            )


def _methods(
    bench: Bench, starts: dict[str, Config], cells: Sequence[Cell], schedule: Changes
) -> Iterator[Figures]:
    """Each method is compared with the head alone, and the refit with full finetuning too."""
    aurocs: dict[Cell, Estimate] = {}
    for start, epsilon, method in cells:
        changes = {"privacy.epsilon": epsilon, "evaluation.resamples": 1000}
        figures = bench.run(varied(starts[start], schedule, _METHODS[method], changes, seeded(0)), _evaluated)
        auroc = aurocs[start, epsilon, method] = Estimate(
            np.array(figures["score"]), np.array(figures["resampled"])
        )
        geometry = figures["geometry"]
        row = {
            "start": start,
            "epsilon": rounded(epsilon),
            "method": method,
            "score": rounded(figures["score"]),
            "over_head": _rounded((auroc - aurocs[start, epsilon, "head"]).as_json()),
            **{
                key: _rounded(geometry[key])
                for key in ("displacement", "effective_dimension", "utilisation_gap")
            },
        }
        if method == "full_refit":
            row["over_full"] = _rounded((auroc - aurocs[start, epsilon, "full"]).as_json())
        print(row, flush=True)
        yield row


def _evaluated(run: Run) -> Figures:
    found = evaluate(run.config)
    subgroups = {}
    for column, comparison in found["subgroups"].items():
        subgroups[f"{column}_gap"] = comparison["gap"] and comparison["gap"]["value"]
        subgroups[f"{column}_worst"] = (
            comparison["gap"] and comparison["groups"][comparison["worst"]]["value"]
        )
    return {
        "score": found["macro_auroc"],
        "resampled": read_evaluation(run.folder.private)[1].macro().resampled.tolist(),
        "metrics": {name: metric["value"] for name, metric in found["metrics"].items()},
        "subgroups": subgroups,
        "geometry": found["geometry"],
    }


def _means(by_seed: list[Figures]) -> Figures:
    return {key: mean([figures[key] for figures in by_seed]) for key in by_seed[0]}


def _rounded(interval: Interval) -> Interval:
    return {key: rounded(value) for key, value in interval.items()}

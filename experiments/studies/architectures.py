"""Architectures on five X-ray findings: each learns from the public images, then gets a private head.

Four start from nothing and are trained whole. Three start from published weights and keep their bodies.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes

from experiments.harness.bench import Bench, Changes, Figures, seeded, varied
from experiments.harness.datasets.xrays import (
    FINDINGS,
    TINY_MODEL,
    only_nih,
    starting_from,
    trained_on_public_xrays,
    xray_config,
    xray_parser,
)
from experiments.harness.markdown import budget, interval, plain, table
from experiments.harness.paired import summary
from experiments.harness.plots import plot_against_epsilon
from experiments.harness.report import report
from experiments.harness.results import Results, distinct, find
from mixmin.config.schema import Config
from mixmin.models.families import locate_classifier, start_classifier

_FROM_NOTHING: dict[str, dict[str, Any]] = {
    "ResNet9": {"name": "resnet9", "args": {"width": 16}},
    "ResNet-18": {"name": "resnet18"},
    "EfficientNet-B0": {"name": "efficientnet_b0"},
    "DenseNet-121": {"name": "densenet121"},
}
_PUBLISHED = {
    "ResNet-18, ImageNet": ("resnet18.a1_in1k", 48),
    "ResNet-50, ImageNet": ("resnet50.a1_in1k", 48),
    "ViT-S, DINOv2": ("facebook/dinov2-small", 56),
}
_PIXELS, _STEPS = 32, 100
_EPSILONS = (0.29, 1.0, 7.89, math.inf)
_SEEDS = 5


def main(argv: list[str]) -> None:
    options = xray_parser("architectures", __doc__).parse_args(argv)
    bench = Bench(options.work)
    base = xray_config(options, bench)
    base = varied(base, only_nih(base), {"private.classes": FINDINGS, "mixture.method": "fixed"})
    seeds = range(options.seeds or (1 if options.quick else _SEEDS))
    rows: list[Figures] = []
    for name, changes in _bodies(bench, base, quick=options.quick):
        config = varied(base, changes)
        model = start_classifier(config.model, locate_classifier(config.model), FINDINGS)
        size = {"pixels": config.model.image_size, "parameters": sum(p.numel() for p in model.parameters())}
        scores = {
            epsilon: [
                bench.run(varied(config, seeded(seed), {"privacy.epsilon": epsilon}))["score"]
                for seed in seeds
            ]
            for epsilon in (_EPSILONS[-3::2] if options.quick else _EPSILONS)
        }
        rows += [
            {"model": name, **size, "epsilon": epsilon if epsilon < math.inf else None}
            | summary(by_seed, no_privacy=scores[math.inf])
            for epsilon, by_seed in scores.items()
        ]
        print(name, [row["score"] for row in rows[-len(scores) :]], flush=True)
    report("architectures", options, {"rows": rows}, tables, _plot)


def _bodies(bench: Bench, base: Config, *, quick: bool) -> Iterator[tuple[str, Changes]]:
    for name, (weights, pixels) in {} if quick else _PUBLISHED.items():
        yield name, starting_from(weights, pixels)
    for name, model in ({"ResNet9": TINY_MODEL.model_dump()} if quick else _FROM_NOTHING).items():
        config = varied(base, {"model": {"image_size": _PIXELS} | model})
        yield name, {**trained_on_public_xrays(bench, config, 2 if quick else _STEPS), "pretrain.steps": 0}


def tables(results: Results) -> dict[str, str]:
    return {"architectures": _table(results)}


def _table(results: Results) -> str:
    rows = results["rows"]
    epsilons = distinct(rows, "epsilon")

    def line(model: str) -> list[object]:
        row = find(rows, model=model, epsilon=1)
        scores = (plain(find(rows, model=model, epsilon=epsilon)["score"]) for epsilon in epsilons)
        return [
            model,
            f"{row['parameters'] / 1e6:.1f} M",
            row["pixels"],
            *scores,
            interval(row["over_no_privacy"]),
        ]

    header = ["Body", "Parameters", "Pixels", *map(budget, epsilons), "ε = 1 less no privacy"]
    return table(header, map(line, distinct(rows, "model")))


def _plot(axes: Axes, results: Results) -> None:
    plot_against_epsilon(axes, [(row["model"], row["epsilon"], row["score"]) for row in results["rows"]])

"""Rare targets that are not among the sources, on Fashion-MNIST at ε = 1, with every default as it is.

The seeds take the targets in turn, so the intervals cover the choice of target too.
"""

from __future__ import annotations

from typing import Any

from experiments.harness.bench import Bench, Figures, add_bench_options, varied
from experiments.harness.datasets.fashion import add_fashion_option
from experiments.harness.datasets.rare_targets import NUM_SOURCES, PREVALENCE, TARGETS, name_of, rare_config
from experiments.harness.datasets.xrays import FEW_STEPS
from experiments.harness.mixtures.methods import Mixtures
from experiments.harness.paired import mean, rounded, summary
from experiments.harness.report import report
from experiments.harness.results import study_parser

_ALWAYS = ("uniform", "learned", "not_private")
_METHODS_BY_RECORDS = {2000: ("none", *_ALWAYS), 30_000: _ALWAYS}
_SEEDS = 5


def main(argv: list[str]) -> None:
    parser = study_parser("rare", __doc__)
    add_bench_options(parser)
    add_fashion_option(parser)
    options = parser.parse_args(argv)
    mixtures = Mixtures(Bench(options.work))
    seeds = range(options.seeds or (1 if options.quick else _SEEDS))
    smaller = [FEW_STEPS, {"proxies.steps": 4}] if options.quick else []
    targets = [TARGETS[seed % len(TARGETS)] for seed in seeds]

    rows: list[dict[str, Any]] = []
    for num_records, methods in ({200: _ALWAYS} if options.quick else _METHODS_BY_RECORDS).items():
        runs: dict[str, list[Figures]] = {method: [] for method in methods}
        for seed, target in zip(seeds, targets, strict=True):
            config = varied(
                rare_config(options.fashion, mixtures.bench.folder, target, num_records), *smaller
            )
            for method in methods:
                runs[method] += mixtures.runs(config, method, [seed])
            print(
                num_records, name_of(target), {name: rounded(own[-1]["score"]) for name, own in runs.items()}
            )
        scores = {method: [figures["score"] for figures in own] for method, own in runs.items()}
        rows += [
            {"records": num_records, "method": method}
            | {"largest_weight": mean([max(one["weights"]["target"].values()) for one in runs[method]])}
            | summary(own, uniform=scores["uniform"], not_private=scores["not_private"])
            | {
                "by_target": {
                    name_of(one): mean(own[at :: len(TARGETS)])
                    for at, one in enumerate(targets[: len(TARGETS)])
                }
            }
            for method, own in scores.items()
        ]
    setting = {"epsilon": 1, "delta": 1e-5, "prevalence": PREVALENCE, "sources": NUM_SOURCES}
    report("rare", options, setting | {"rows": rows})

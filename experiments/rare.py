"""Rare targets that are not among the sources, on Fashion-MNIST at ε = 1, with every default as it is."""

from __future__ import annotations

from typing import Any

from experiments.bench import Bench, add_bench_options, varied
from experiments.fashion import add_fashion_option
from experiments.mixtures import Mixtures
from experiments.paired import mean, mean_by_seed, summary
from experiments.rare_data import NUM_SOURCES, PREVALENCE, TARGETS, name_of, rare_config
from experiments.report import report
from experiments.results import study_parser
from experiments.xrays import FEW_STEPS

_ALWAYS = ("uniform", "learned", "not_private")
_METHODS_BY_RECORDS = {2000: ("none", *_ALWAYS, "published_rule"), 30_000: _ALWAYS}
_SEEDS = 5


def main(argv: list[str]) -> None:
    parser = study_parser("rare", __doc__)
    add_bench_options(parser)
    add_fashion_option(parser)
    options = parser.parse_args(argv)
    mixtures = Mixtures(Bench(options.work))
    seeds = range(options.seeds or (1 if options.quick else _SEEDS))
    targets = TARGETS[:1] if options.quick else TARGETS
    smaller = [FEW_STEPS, {"proxies.steps": 4}] if options.quick else []

    rows: list[dict[str, Any]] = []
    for num_records, methods in ({200: _ALWAYS} if options.quick else _METHODS_BY_RECORDS).items():
        scores: dict[str, list[list[float | None]]] = {method: [] for method in methods}
        for target in targets:
            config = varied(
                rare_config(options.fashion, mixtures.bench.folder, target, num_records), *smaller
            )
            for method in methods:
                scores[method].append(mixtures.scores(config, method, seeds))
            print(num_records, name_of(target), {name: mean(own[-1]) for name, own in scores.items()})
        by_seed = {method: mean_by_seed(own) for method, own in scores.items()}
        rows += [
            {"records": num_records, "method": method}
            | summary(by_seed[method], uniform=by_seed["uniform"], not_private=by_seed["not_private"])
            | {"by_target": dict(zip(map(name_of, targets), map(mean, scores[method]), strict=True))}
            for method in methods
        ]
    setting = {"epsilon": 1, "delta": 1e-5, "prevalence": PREVALENCE, "sources": NUM_SOURCES}
    report("rare", options, setting | {"rows": rows})

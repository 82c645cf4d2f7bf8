"""Rare targets that are not among the sources, on Fashion-MNIST at ε = 1, with every default as it is.

The seeds take the targets in turn, so the intervals cover the choice of target too.
"""

from __future__ import annotations

from typing import Any

from matplotlib.axes import Axes

from experiments.harness.bench import Bench, Figures, add_bench_options, varied
from experiments.harness.datasets.fashion import add_fashion_option
from experiments.harness.datasets.rare_targets import NUM_SOURCES, PREVALENCE, TARGETS, name_of, rare_config
from experiments.harness.datasets.xrays import FEW_STEPS
from experiments.harness.markdown import interval_unless, plain, table
from experiments.harness.mixtures.methods import METHODS, Mixtures
from experiments.harness.paired import mean, rounded, summary
from experiments.harness.plots import OVER_UNIFORM, plot_differences
from experiments.harness.report import report
from experiments.harness.results import Results, Row, study_parser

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
                num_records,
                name_of(target),
                {name: rounded(by_run[-1]["score"]) for name, by_run in runs.items()},
            )
        scores = {method: [figures["score"] for figures in by_run] for method, by_run in runs.items()}
        rows += [
            {"records": num_records, "method": method}
            | {"largest_weight": mean([max(one["weights"]["target"].values()) for one in runs[method]])}
            | summary(by_run, uniform=scores["uniform"], not_private=scores["not_private"])
            | {
                "by_target": {
                    name_of(one): mean(by_run[at :: len(TARGETS)])
                    for at, one in enumerate(targets[: len(TARGETS)])
                }
            }
            for method, by_run in scores.items()
        ]
    setting = {"epsilon": 1, "delta": 1e-5, "prevalence": PREVALENCE, "sources": NUM_SOURCES}
    report("rare", options, setting | {"rows": rows}, tables, _plot)


def tables(results: Results) -> dict[str, str]:
    return {"rare": _table(results)}


def _table(results: Results) -> str:
    def line(row: Row) -> list[str]:
        gaps = (
            interval_unless(row["method"] == name, row[f"over_{name}"]) for name in ("uniform", "not_private")
        )
        by_target = map(plain, row["by_target"].values())
        return [
            f"{row['records']:,}",
            METHODS[row["method"]],
            *by_target,
            plain(row["score"]),
            *gaps,
            plain(row["largest_weight"], 2),
        ]

    rows = results["rows"]
    header = ["Records", "Mixture", *rows[0]["by_target"], "Mean", "Less uniform", "Less without privacy"]
    return table([*header, "Largest weight"], map(line, rows))


def _plot(axes: Axes, results: Results) -> None:
    rows = results["rows"]
    points = [(METHODS[row["method"]], f"{row['records']:,} records", row["over_uniform"]) for row in rows]
    plot_differences(axes, points, OVER_UNIFORM)

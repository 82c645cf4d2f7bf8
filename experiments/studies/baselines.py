"""Every way of choosing a mixture, at ε = 1, 2 and 5: for all findings at once, and with a run for each.

With --xrays this is the reported study. With --config it runs on your own data, images or text.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

from experiments.harness.bench import Bench, Figures, seeded, varied
from experiments.harness.datasets.xrays import only, xray_config, xray_parser
from experiments.harness.mixtures.methods import METHODS, Mixtures
from experiments.harness.mixtures.random_search import NUM_CANDIDATES
from experiments.harness.paired import mean, summary
from experiments.harness.report import report
from experiments.harness.results import Row
from experiments.harness.thumbnail_proxy import thumbnail_proxies
from experiments.studies.baselines_tables import COMPARED_WITH, TOGETHER, Rows, all_tables, plot
from mixmin import load_config
from mixmin.config.schema import Config
from mixmin.errors import InputError, suggest
from mixmin.runs.weights import Table
from mixmin.tasks.supervised.task import SupervisedTask

_SEEDS = 5


def main(argv: list[str]) -> None:
    options = _parser().parse_args(argv)
    bench = Bench(options.work)
    if options.config:
        config = load_config(options.config)
        proxies = {"proxies.kind": "network"}
        options.out = options.out or config.output
    else:
        config = xray_config(options, bench)
        proxies = dict(thumbnail_proxies(quick=options.quick))
    findings = config.private.classes if config.task == "multilabel" else ()
    findings = (findings[:1] if options.quick else findings) if options.findings is None else options.findings
    if unknown := [finding for finding in findings if finding not in config.private.classes]:
        raise InputError(
            f"--findings: there is no class {unknown[0]!r}; {suggest(unknown[0], config.private.classes)}"
        )
    epsilons = options.epsilons or ([1.0] if options.quick else [1.0, 2.0, 5.0])
    seeds = range(options.seeds or (1 if options.quick else _SEEDS))

    mixtures = Mixtures(bench, proxies, 2 if options.quick else NUM_CANDIDATES)
    methods = [
        method
        for method in _applicable(bench, config)
        if method in {"uniform", *(options.methods or METHODS)}
    ]
    rows: Rows = []
    for epsilon, scope in itertools.product(epsilons, (TOGETHER, *findings)):
        scoped = varied(config, {} if scope == TOGETHER else only(scope), {"privacy.epsilon": epsilon})
        runs = {method: mixtures.runs(scoped, method, seeds) for method in methods}
        compared = _compared(runs) if scope == TOGETHER else _scores(runs)
        rows += [{"scope": scope, "epsilon": epsilon} | row for row in compared]
        print(f"{scope}, ε = {epsilon:g}:", {row["method"]: row["score"] for row in rows[-len(runs) :]})

    report("baselines", options, {"delta": config.privacy.delta, "rows": rows}, all_tables, plot)


def _parser() -> argparse.ArgumentParser:
    parser = xray_parser("baselines", __doc__)
    parser.add_argument("--config", type=Path, help="a run's config; the tables go to its output folder")
    parser.add_argument("--epsilons", type=float, nargs="+", metavar="E", help="in place of 1, 2 and 5")
    parser.add_argument("--findings", nargs="*", metavar="CLASS", help="those that get a run of their own")
    parser.add_argument("--methods", nargs="+", choices=METHODS, metavar="NAME", help=", ".join(METHODS))
    return parser


def _applicable(bench: Bench, config: Config) -> list[str]:
    with bench.open(varied(config, seeded(0))) as run:
        sources, on_images = run.task.sources, isinstance(run.task, SupervisedTask)
    left_out = set() if on_images else {"subspace", "published"}
    if len(sources.pool_sizes) == 1:
        left_out |= {"subspace"}
    if not sources.namesakes.any() or sources.namesakes.all():
        left_out |= {method for method in METHODS if method.startswith("namesake")}
    return [method for method in METHODS if method not in left_out]


def _scores(runs: dict[str, list[Figures]]) -> Iterator[Row]:
    """The tables compare the runs for single findings only after averaging them, seed by seed."""
    for method, by_seed in runs.items():
        yield {"method": method} | summary([run["score"] for run in by_seed])


def _compared(runs: dict[str, list[Figures]]) -> Iterator[Row]:
    scores = {method: [run["score"] for run in by_seed] for method, by_seed in runs.items()}
    others = {name: scores[name] for name in COMPARED_WITH if name in scores}
    for method, by_seed in runs.items():
        row = {"method": method} | summary(scores[method], **others)
        if len(classes := by_seed[0].get("by_class", ())) > 1:
            row["by_class"] = {name: mean([run["by_class"][name] for run in by_seed]) for name in classes}
        yield row | {"weight_on_namesake": mean([_on_namesakes(run["weights"]) for run in by_seed])}


def _on_namesakes(weights: Table) -> float | None:
    return mean(
        [
            sum(weight for source, weight in row.items() if source.rpartition("/")[2] == output)
            for output, row in weights.items()
        ]
    )

"""Every way of choosing a mixture, at ε = 1, 2 and 5: for all findings at once, and with a run for each.

With --xrays this is the reported study. With --config it runs on your own data, images or text.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from experiments import markdown
from experiments.bench import Bench, Figures, seeded, varied
from experiments.mixtures import METHODS, Mixtures
from experiments.paired import mean, mean_by_seed, summary
from experiments.random_search import NUM_CANDIDATES
from experiments.results import write_results
from experiments.thumbnail_proxy import thumbnail_proxies
from experiments.xrays import FINDINGS, only, xray_config, xray_parser
from mixmin import load_config
from mixmin.config.schema import Config
from mixmin.errors import InputError, suggest
from mixmin.tasks.images.task import ImageTask

TOGETHER = "all"
_SEEDS, _SEEDS_ON_XRAYS = 5, 10
_COMPARED_WITH = ("uniform", "namesake", "not_private")

Rows = list[dict[str, Any]]


def main(argv: list[str]) -> None:
    options = _parser().parse_args(argv)
    bench = Bench(options.work)
    if options.config:
        config, name = load_config(options.config), f"baselines_{options.config.stem}"
        findings = config.private.classes if config.task == "multilabel" else ()
        proxies, num_seeds = {"proxies.kind": "network"}, _SEEDS
        options.out = options.out or config.output
    else:
        config, name, findings = xray_config(options, bench), "baselines", FINDINGS
        proxies = dict(thumbnail_proxies(quick=options.quick))
        num_seeds = _SEEDS_ON_XRAYS
    findings = (findings[:1] if options.quick else findings) if options.findings is None else options.findings
    if unknown := [finding for finding in findings if finding not in config.private.classes]:
        raise InputError(
            f"--findings: there is no class {unknown[0]!r}; {suggest(unknown[0], config.private.classes)}"
        )
    epsilons = options.epsilons or ([1.0] if options.quick else [1.0, 2.0, 5.0])
    seeds = range(options.seeds or (1 if options.quick else num_seeds))

    mixtures = Mixtures(bench, proxies, 2 if options.quick else NUM_CANDIDATES)
    methods = [method for method in _applicable(bench, config) if method in {"uniform", *options.methods}]
    rows: Rows = []
    for epsilon, scope in itertools.product(epsilons, (TOGETHER, *findings)):
        scoped = varied(config, {} if scope == TOGETHER else only(scope), {"privacy.epsilon": epsilon})
        own_seeds = seeds if scope == TOGETHER or options.seeds else seeds[:_SEEDS]
        runs = {method: mixtures.runs(scoped, method, own_seeds) for method in methods}
        rows += [{"scope": scope, "epsilon": epsilon} | row for row in _compared(runs)]
        print(f"{scope}, ε = {epsilon:g}:", {row["method"]: row["score"] for row in rows[-len(runs) :]})

    command = f"python -m experiments baselines {'--config FILE' if options.config else '--xrays FOLDER'}"
    path = write_results(name, options, {"command": command, "delta": config.privacy.delta, "rows": rows})
    if options.config:
        path.with_suffix(".md").write_text("\n\n".join(_all_tables(rows, epsilons)) + "\n", encoding="utf-8")
    print(path)


def against_epsilon(rows: Rows) -> str:
    """All outputs in one run: each method's score, and its paired difference from uniform."""
    cells = {(row["method"], row["epsilon"]): row for row in rows if row["scope"] == TOGETHER}
    methods, epsilons = (dict.fromkeys(part) for part in zip(*cells, strict=True))
    return markdown.table(
        ["Mixture", *map(markdown.budget, epsilons)],
        ([METHODS[method], *(_cell(cells[method, epsilon]) for epsilon in epsilons)] for method in methods),
    )


def by_finding(rows: Rows, epsilon: float) -> str:
    """A run for each finding, each of which spends all of ε."""
    cells = {
        (row["method"], row["scope"]): row
        for row in rows
        if row["epsilon"] == epsilon and row["scope"] != TOGETHER
    }
    methods, findings = (dict.fromkeys(part) for part in zip(*cells, strict=True))

    def line(method: str) -> list[str]:
        scores = (markdown.plain(cells[method, finding]["score"]) for finding in findings)
        return [METHODS[method], *scores, _cell(over_findings(rows, method, epsilon))]

    return markdown.table(["Mixture", *findings, "Mean"], map(line, methods))


def over_findings(rows: Rows, method: str, epsilon: float) -> dict[str, Any]:
    """The mean over the findings that had a run each."""
    own = [row for row in rows if row["epsilon"] == epsilon and row["scope"] != TOGETHER]

    def by_seed(name: str) -> list[float | None]:
        return mean_by_seed(row["by_seed"] for row in own if row["method"] == name)

    others = {name: by_seed(name) for name in _COMPARED_WITH if by_seed(name)}
    return {"method": method} | summary(by_seed(method), **others)


def by_class(rows: Rows, epsilon: float, methods: Sequence[str] = tuple(METHODS)) -> str:
    """Each finding within the run for all of them."""
    own = [
        row
        for row in rows
        if (row["scope"], row["epsilon"]) == (TOGETHER, epsilon) and row["method"] in methods
    ]
    return markdown.table(
        ["Finding", *(METHODS[row["method"]] for row in own)],
        ([name, *(markdown.plain(row["by_class"][name]) for row in own)] for name in own[0]["by_class"]),
    )


def _parser() -> argparse.ArgumentParser:
    parser = xray_parser("baselines", __doc__)
    parser.add_argument("--config", type=Path, help="a run's config; the tables go to its output folder")
    parser.add_argument("--epsilons", type=float, nargs="+", metavar="E", help="in place of 1, 2 and 5")
    parser.add_argument("--findings", nargs="*", metavar="CLASS", help="those that get a run of their own")
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, default=METHODS, metavar="NAME", help=", ".join(METHODS)
    )
    return parser


def _applicable(bench: Bench, config: Config) -> list[str]:
    with bench.open(varied(config, seeded(0))) as run:
        sources, on_images = run.task.sources, isinstance(run.task, ImageTask)
    left_out = set() if on_images else {"subspace", "published"}
    if len(sources.pool_sizes) == 1:
        left_out |= {"subspace"}
    if not sources.namesakes.any() or sources.namesakes.all():
        left_out |= {method for method in METHODS if method.startswith("namesake")}
    return [method for method in METHODS if method not in left_out]


def _compared(runs: dict[str, list[Figures]]) -> Iterator[dict[str, Any]]:
    scores = {method: [run["score"] for run in own] for method, own in runs.items()}
    others = {name: scores[name] for name in _COMPARED_WITH if name in scores}
    for method, own in runs.items():
        row = {"method": method} | summary(scores[method], **others)
        if len(classes := own[0].get("by_class", ())) > 1:
            row["by_class"] = {name: mean([run["by_class"][name] for run in own]) for name in classes}
        yield row


def _cell(row: dict[str, Any]) -> str:
    gain = "" if row["method"] == "uniform" else f" ({markdown.interval(row['over_uniform'])})"
    return markdown.plain(row["score"]) + gain


def _all_tables(rows: Rows, epsilons: Sequence[float]) -> Iterator[str]:
    yield "# Baselines"
    yield (
        "AUROC, or perplexity for text, as a mean over seeds. In brackets: the paired difference from "
        "uniform, with its 95% interval. No guarantee covers these figures."
    )
    yield from ("## All outputs in one run", against_epsilon(rows))
    for epsilon in epsilons:
        if "by_class" in rows[0]:
            yield from (f"## Each finding within that run, ε = {epsilon:g}", by_class(rows, epsilon))
        if any(row["scope"] != TOGETHER for row in rows):
            yield from (f"## A run for each finding, ε = {epsilon:g}", by_finding(rows, epsilon))

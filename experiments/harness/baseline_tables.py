"""The tables of the baselines study. In brackets is the paired difference from uniform, with its interval."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from experiments.harness import markdown
from experiments.harness.mixtures.methods import METHODS
from experiments.harness.paired import mean_by_seed, summary

TOGETHER = "all"
"""The scope of a run for all outputs. Any other scope is one finding."""
COMPARED_WITH = ("uniform", "namesake", "not_private")

Rows = list[dict[str, Any]]


def all_tables(rows: Rows) -> Iterator[tuple[str, str]]:
    yield "All outputs in one run", against_epsilon(rows)
    if means := means_of_runs(rows):
        yield "The mean of a run for each finding", against_epsilon(means)
    for epsilon in dict.fromkeys(row["epsilon"] for row in rows):
        if "by_class" in rows[0]:
            yield f"Each finding within that run, ε = {epsilon:g}", by_class(rows, epsilon)
        if any(row["scope"] != TOGETHER for row in rows if row["epsilon"] == epsilon):
            yield f"A run for each finding, ε = {epsilon:g}", by_finding(rows, epsilon)


def against_epsilon(rows: Rows) -> str:
    """All outputs in one run: each method's score, and its paired difference from uniform."""
    cells = {(row["method"], row["epsilon"]): row for row in rows if row["scope"] == TOGETHER}
    methods, epsilons = (dict.fromkeys(part) for part in zip(*cells, strict=True))
    return markdown.table(
        ["Mixture", *map(markdown.budget, epsilons)],
        ([METHODS[method], *(_cell(cells[method, epsilon]) for epsilon in epsilons)] for method in methods),
    )


def by_finding(rows: Rows, epsilon: float, methods: Sequence[str] = tuple(METHODS)) -> str:
    """A run for each finding, each of which spends all of ε."""
    cells = {
        (row["method"], row["scope"]): row["score"]
        for row in rows
        if row["epsilon"] == epsilon and row["scope"] != TOGETHER and row["method"] in methods
    }
    shown, findings = (dict.fromkeys(part) for part in zip(*cells, strict=True))
    return markdown.table(
        ["Finding", *(METHODS[method] for method in shown)],
        ([name, *(markdown.plain(cells[method, name]) for method in shown)] for name in findings),
    )


def means_of_runs(rows: Rows) -> Rows:
    """The runs for each finding, averaged into rows like those of one run for all."""
    cells = dict.fromkeys((row["method"], row["epsilon"]) for row in rows if row["scope"] != TOGETHER)
    return [
        {"scope": TOGETHER, "epsilon": epsilon} | over_findings(rows, method, epsilon)
        for method, epsilon in cells
    ]


def over_findings(rows: Rows, method: str, epsilon: float) -> dict[str, Any]:
    """The mean over the findings that had a run each."""
    own = [row for row in rows if row["epsilon"] == epsilon and row["scope"] != TOGETHER]

    def by_seed(name: str) -> list[float | None]:
        return mean_by_seed(row["by_seed"] for row in own if row["method"] == name)

    others = {name: by_seed(name) for name in COMPARED_WITH if by_seed(name)}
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


def _cell(row: dict[str, Any]) -> str:
    gain = "" if row["method"] == "uniform" else f" ({markdown.interval(row['over_uniform'])})"
    return markdown.plain(row["score"]) + gain

"""The tables of the baselines study. In brackets is the paired difference from uniform, with its interval."""

from __future__ import annotations

from collections.abc import Sequence

from matplotlib.axes import Axes

from experiments.harness.markdown import budget, interval, plain, table
from experiments.harness.mixtures.methods import METHODS
from experiments.harness.paired import mean_by_seed, summary
from experiments.harness.plots import OVER_UNIFORM, plot_differences
from experiments.harness.results import Results, Row, distinct, find

TOGETHER = "all"
"""The scope of a run for all outputs. Any other scope is one finding."""
COMPARED_WITH = ("uniform", "namesake", "not_private")
_METHODS_IN_DOCS = ("uniform", "learned", "namesake", "namesake_learned", "not_private")

Rows = list[Row]


def tables(results: Results) -> dict[str, str]:
    """The selection in docs/results.md."""
    rows = results["rows"]
    selection = {
        "baselines": against_epsilon(rows),
        "prior_and_learning": prior_and_learning(results),
        "by_class": by_class(rows, 1, _METHODS_IN_DOCS),
    }
    if means := means_of_runs(rows):
        selection["finding_by_finding"] = against_epsilon(means)
        selection["by_finding"] = by_finding(rows, 1, ("search", "published", *_METHODS_IN_DOCS))
    return selection


def all_tables(results: Results) -> dict[str, str]:
    """Every table that the rows can fill, by heading."""
    rows = results["rows"]
    found = {"All outputs in one run": against_epsilon(rows)}
    if means := means_of_runs(rows):
        found["The mean of a run for each finding"] = against_epsilon(means)
    for epsilon in distinct(rows, "epsilon"):
        if "by_class" in rows[0]:
            found[f"Each finding within that run, ε = {epsilon:g}"] = by_class(rows, epsilon)
        if any(row["scope"] != TOGETHER for row in rows if row["epsilon"] == epsilon):
            found[f"A run for each finding, ε = {epsilon:g}"] = by_finding(rows, epsilon)
    return found


def against_epsilon(rows: Rows) -> str:
    """All outputs in one run: each method's score, and its paired difference from uniform."""
    cells = {(row["method"], row["epsilon"]): row for row in rows if row["scope"] == TOGETHER}
    methods, epsilons = (dict.fromkeys(part) for part in zip(*cells, strict=True))
    return table(
        ["Mixture", *map(budget, epsilons)],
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
    return table(
        ["Finding", *(METHODS[method] for method in shown)],
        ([name, *(plain(cells[method, name]) for method in shown)] for name in findings),
    )


def means_of_runs(rows: Rows) -> Rows:
    """The runs for each finding, averaged into rows like those of one run for all."""
    cells = dict.fromkeys((row["method"], row["epsilon"]) for row in rows if row["scope"] != TOGETHER)
    return [
        {"scope": TOGETHER, "epsilon": epsilon} | over_findings(rows, method, epsilon)
        for method, epsilon in cells
    ]


def over_findings(rows: Rows, method: str, epsilon: float) -> Row:
    """The mean over the findings that had a run each."""
    selected = [row for row in rows if row["epsilon"] == epsilon and row["scope"] != TOGETHER]

    def by_seed(name: str) -> list[float | None]:
        return mean_by_seed(row["by_seed"] for row in selected if row["method"] == name)

    others = {name: by_seed(name) for name in COMPARED_WITH if by_seed(name)}
    return {"method": method} | summary(by_seed(method), **others)


def by_class(rows: Rows, epsilon: float, methods: Sequence[str] = tuple(METHODS)) -> str:
    """Each finding within the run for all of them."""
    selected = [
        row
        for row in rows
        if (row["scope"], row["epsilon"]) == (TOGETHER, epsilon) and row["method"] in methods
    ]
    return table(
        ["Finding", *(METHODS[row["method"]] for row in selected)],
        ([name, *(plain(row["by_class"][name]) for row in selected)] for name in selected[0]["by_class"]),
    )


def _cell(row: Row) -> str:
    gain = "" if row["method"] == "uniform" else f" ({interval(row['over_uniform'])})"
    return plain(row["score"]) + gain


def prior_and_learning(results: Results) -> str:
    rows = [row for row in results["rows"] if row["scope"] == TOGETHER]
    parts = {
        "the prior alone, over uniform": ("namesake", "uniform"),
        "learning alone, over uniform: parallel": ("learned", "uniform"),
        "learning alone, over uniform: sequential": ("learned_sequential", "uniform"),
        "learning, over the prior: parallel": ("namesake_learned", "namesake"),
        "learning, over the prior: sequential": ("namesake_learned_sequential", "namesake"),
        "learning without privacy, over the prior": ("not_private", "namesake"),
    }
    epsilons = distinct(rows, "epsilon")
    return table(
        ["What is gained by", *map(budget, epsilons), f"Weight on the namesake, {budget(epsilons[0])}"],
        (
            [
                name,
                *(interval(find(rows, method=ours, epsilon=one)[f"over_{theirs}"]) for one in epsilons),
                plain(find(rows, method=ours)["weight_on_namesake"], 2),
            ]
            for name, (ours, theirs) in parts.items()
        ),
    )


def plot(axes: Axes, results: Results) -> None:
    rows = [row for row in results["rows"] if row["scope"] == TOGETHER]
    points = [(METHODS[row["method"]], budget(row["epsilon"]), row["over_uniform"]) for row in rows]
    plot_differences(axes, points, OVER_UNIFORM)

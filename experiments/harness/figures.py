"""One small plot for each study, from its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.harness.baseline_tables import TOGETHER
from experiments.harness.markdown import budget
from experiments.harness.mixtures.methods import METHODS
from experiments.harness.study_tables import STARTS, Results, Row

_OVER_UNIFORM = "score less that of the uniform mixture"


def draw(name: str, results: Results, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    _PLOTS[name](axes, results)
    axes.spines[["top", "right"]].set_visible(False)
    if len(axes.get_legend_handles_labels()[1]) > 1:
        figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    figure.savefig(path, dpi=90, metadata={"Software": None})


def _differences(axes: Axes, points: Sequence[tuple[str, str, Row]], title: str) -> None:
    """Each point is a line's name, a series and an interval."""
    lines = list(dict.fromkeys(line for line, _, _ in points))
    series = list(dict.fromkeys(name for _, name, _ in points))
    for index, name in enumerate(series):
        own = [(line, found) for line, one, found in points if one == name and found["value"] is not None]
        heights = [lines.index(line) + 0.22 * (index - (len(series) - 1) / 2) for line, _ in own]
        errors = [0 if found["low"] is None else found["value"] - found["low"] for _, found in own]
        axes.errorbar([found["value"] for _, found in own], heights, xerr=errors, fmt="o", ms=4, label=name)
    axes.axvline(0, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(lines)), lines, fontsize="small")
    axes.invert_yaxis()
    axes.set_xlabel(title)


def _against_epsilon(axes: Axes, points: Sequence[tuple[str, float | None, float]]) -> None:
    """Each point is a series, an ε and an AUROC. A dotted line is the series without privacy."""
    for name in dict.fromkeys(point[0] for point in points):
        scores = {epsilon: score for one, epsilon, score in points if one == name}
        ceiling = scores.pop(None, None)
        (line,) = axes.plot(*zip(*scores.items(), strict=True), "o-", ms=4, label=name)
        if ceiling is not None:
            axes.axhline(ceiling, color=line.get_color(), linestyle=":", linewidth=1)
    axes.set(xlabel="ε (dotted: no privacy)", ylabel="AUROC")


def _baselines(axes: Axes, results: Results) -> None:
    rows = [row for row in results["rows"] if row["scope"] == TOGETHER]
    points = [(METHODS[row["method"]], budget(row["epsilon"]), row["over_uniform"]) for row in rows]
    _differences(axes, points, _OVER_UNIFORM)


def _rare(axes: Axes, results: Results) -> None:
    rows = results["rows"]
    points = [(METHODS[row["method"]], f"{row['records']:,} records", row["over_uniform"]) for row in rows]
    _differences(axes, points, _OVER_UNIFORM)


def _composition(axes: Axes, results: Results) -> None:
    points = [
        (f"{row['data']}, {row['units']:,} units, {row['share']:g}", row["composition"], row["over_uniform"])
        for row in results["rows"]
        if row["share"]
    ]
    _differences(axes, points, _OVER_UNIFORM)


def _recipe(axes: Axes, results: Results) -> None:
    points = [(row["step"].replace("_", " "), "", row["over_previous"]) for row in results["rows"][1:]]
    _differences(axes, points, "change in AUROC from the step before")


def _proxy_budget(axes: Axes, results: Results) -> None:
    _differences(axes, [(row["proxy"], "", row["over_uniform"]) for row in results["rows"]], _OVER_UNIFORM)
    axes.set_ylabel("proxy: epochs of training")


def _starts(axes: Axes, results: Results) -> None:
    _against_epsilon(axes, [(STARTS[row["start"]], row["epsilon"], row["score"]) for row in results["heads"]])


def _architectures(axes: Axes, results: Results) -> None:
    _against_epsilon(axes, [(row["model"], row["epsilon"], row["score"]) for row in results["rows"]])


def _hospitals(axes: Axes, results: Results) -> None:
    points = [
        (f"{row['trained_at']}, {place}", row["epsilon"], row[key])
        for row in results["rows"]
        for place, key in (("at home", "own_hospital"), ("away", "score"))
    ]
    _against_epsilon(axes, points)


_PLOTS: dict[str, Callable[[Axes, dict[str, Any]], None]] = {
    "architectures": _architectures,
    "baselines": _baselines,
    "composition": _composition,
    "hospitals": _hospitals,
    "proxy_budget": _proxy_budget,
    "rare": _rare,
    "recipe": _recipe,
    "starts": _starts,
}

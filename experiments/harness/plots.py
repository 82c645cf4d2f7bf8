"""The two kinds of plot that the studies draw."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.harness.results import Results, Row

Plot = Callable[[Axes, Results], None]

OVER_UNIFORM = "score less that of the uniform mixture"


def draw(plot: Plot, results: Results, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    plot(axes, results)
    axes.spines[["top", "right"]].set_visible(False)
    if len(axes.get_legend_handles_labels()[1]) > 1:
        figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    figure.savefig(path, dpi=90, metadata={"Software": None})


def plot_differences(axes: Axes, points: Sequence[tuple[str, str, Row]], title: str) -> None:
    """Each point is a line's name, a series and an interval."""
    lines = list(dict.fromkeys(line for line, _, _ in points))
    series = list(dict.fromkeys(name for _, name, _ in points))
    for index, name in enumerate(series):
        shown = [(line, found) for line, one, found in points if one == name and found["value"] is not None]
        heights = [lines.index(line) + 0.22 * (index - (len(series) - 1) / 2) for line, _ in shown]
        errors = [0 if found["low"] is None else found["value"] - found["low"] for _, found in shown]
        axes.errorbar([found["value"] for _, found in shown], heights, xerr=errors, fmt="o", ms=4, label=name)
    axes.axvline(0, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(lines)), lines, fontsize="small")
    axes.invert_yaxis()
    axes.set_xlabel(title)


def plot_against_epsilon(axes: Axes, points: Sequence[tuple[str, float | None, float]]) -> None:
    """Each point is a series, an ε and an AUROC. A dotted line is the series without privacy."""
    for name in dict.fromkeys(point[0] for point in points):
        scores = {epsilon: score for one, epsilon, score in points if one == name}
        ceiling = scores.pop(None, None)
        (line,) = axes.plot(*zip(*scores.items(), strict=True), "o-", ms=4, label=name)
        if ceiling is not None:
            axes.axhline(ceiling, color=line.get_color(), linestyle=":", linewidth=1)
    axes.set(xlabel="ε (dotted: no privacy)", ylabel="AUROC")

"""The league as one picture: a strip for each row, on which better is to the right."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from experiments.harness.paired import mean
from experiments.harness.results import Results
from experiments.league.row import COLUMNS
from experiments.league.table import columns_of

_MARKS: dict[str, dict[str, Any]] = {
    "public": {"marker": "s", "color": "#999999", "markersize": 6},
    "opacus": {"marker": "^", "color": "#E69F00", "markersize": 7},
    "uniform_opacus": {"marker": "v", "color": "#D55E00", "markersize": 7},
    "dp_ebm": {"marker": "D", "color": "#009E73", "markersize": 6},
    "parallel": {"marker": "o", "color": "#56B4E9", "markersize": 6, "fillstyle": "none"},
    "mixmin": {"marker": "o", "color": "#0072B2", "markersize": 9, "zorder": 1.9},
    "not_private": {"marker": "|", "color": "black", "markersize": 14, "markeredgewidth": 2},
}


def draw(rows: Sequence[Results], path: Path) -> None:
    """Scores between 0 and 1 share an axis. A row of another kind, such as perplexity, has its own."""
    shared = [row for row in rows if not row["lower_is_better"]]
    panels = [shared] * bool(shared) + [[row] for row in rows if row["lower_is_better"]]
    figure = Figure(figsize=(9, 1 + 0.3 * (len(rows) + len(panels))), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=[len(panel) for panel in panels])
    for (axes,), panel in zip(grid, panels, strict=True):
        for column in columns_of(panel):
            scores = [mean(row["scores"].get(column, [])) for row in panel]
            axes.plot(scores, range(len(panel)), linestyle="none", **_MARKS[column])
        axes.set_yticks(range(len(panel)), [f"{row['title']} ({row['metric']})" for row in panel])
        axes.set_ylim(len(panel) - 0.5, -0.5)
        axes.xaxis.set_inverted(panel[0]["lower_is_better"])
        axes.grid(axis="y", color="#eeeeee")
        axes.set_axisbelow(True)
        axes.tick_params(axis="y", length=0, labelsize="small")
        axes.spines[["top", "right", "left"]].set_visible(False)
    handles = [
        Line2D([], [], linestyle="none", label=COLUMNS[one], **_MARKS[one]) for one in columns_of(rows)
    ]
    figure.legend(handles=handles, loc="outside upper center", ncols=4, frameon=False, fontsize="small")
    figure.supxlabel("Test score at ε = 1, δ = 1e-5. Better is to the right.", fontsize="small")
    figure.savefig(path, dpi=100, metadata={"Software": None})

"""The attacks' ROC curves, under the one that the claim allows."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def draw_roc(results: dict[str, Any], path: Path) -> None:
    """Write a PNG. It holds no name from the user's files."""
    figure, rates = Figure(figsize=(10, 4.6)), results["false_positive_rates"]
    linear, logarithmic = figure.subplots(1, 2, gridspec_kw={"left": 0.07, "right": 0.98})
    for axes in (linear, logarithmic):
        axes.fill_between(rates, results["allowed_roc"], 1, color="tab:red", alpha=0.08, linewidth=0)
        axes.plot(rates, results["allowed_roc"], color="black", label="the most that the claim allows")
        axes.plot(rates, rates, color="grey", linestyle=":", label="guessing")
        for row in results["rows"]:
            axes.plot(rates, row["roc"], linewidth=1, label=f"{row['canary']}, {row['view']}")
        axes.set(xlabel="False-positive rate", ylabel="True-positive rate")
    linear.set(xlim=(0, 1), ylim=(0, 1))
    logarithmic.set(xscale="log", yscale="log", xlim=(rates[0], 1), ylim=(rates[0], 1))
    linear.legend(loc="lower right", fontsize="small")
    figure.suptitle(
        f"Audit of {results['game']} at ε = {results['claimed_epsilon']:g}: {results['verdict']}. "
        "A measured curve may cross the limit by chance; the verdict allows for that.",
        fontsize="medium",
    )
    figure.savefig(path, format="png", dpi=110)

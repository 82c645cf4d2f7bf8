"""The tables and the plot of the starts study."""

from __future__ import annotations

from collections.abc import Callable

from matplotlib.axes import Axes
from scipy import stats

from experiments.harness.markdown import MISSING, budget, interval, interval_unless, plain, table
from experiments.harness.plots import plot_against_epsilon
from experiments.harness.results import Results, Row, distinct, find

STARTS = {
    "random": "random",
    "imagenet": "ImageNet",
    "self_supervised": "DINOv2",
    "xrays_dp": "X-rays, with DP",
    "xrays": "X-rays",
}
_FINETUNING = {"head": "head", "lora": "LoRA", "full": "full", "full_refit": "full, then refit"}
_FEWEST_TO_CORRELATE = 8
_METRICS = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "average_precision": "mAP",
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "brier": "Brier",
    "ece": "ECE",
}
_SUBGROUPS = {"sex_gap": "Sex gap", "age_gap": "Age gap", "sex_worst": "Worse sex", "age_worst": "Worst age"}


def tables(results: Results) -> dict[str, str]:
    parts = heads, metrics, subgroups, methods, refit, correlations
    return {part.__name__: part(results) for part in parts}


def heads(results: Results) -> str:
    rows = results["heads"]
    epsilons = distinct(rows, "epsilon")
    contrasts = {"self_supervised": "objective contrast", "xrays": "domain contrast"}

    def line(title: str, start: str, cell: Callable[[Row], str]) -> list[str]:
        return [title, *(cell(find(rows, start=start, epsilon=epsilon)) for epsilon in epsilons)]

    starts = distinct(rows, "start")
    lines = [line(STARTS[start], start, lambda row: plain(row["score"])) for start in starts]
    lines += [
        line(f"**{contrasts[start]}**", start, lambda row: interval(row["over_imagenet"]))
        for start in starts
        if start in contrasts
    ]
    return table(["Start", *map(budget, epsilons)], lines)


def metrics(results: Results) -> str:
    return table(
        ["Start", *_METRICS.values()],
        (
            [STARTS[row["start"]], *(plain(row["metrics"][name]) for name in _METRICS)]
            for row in results["heads"]
            if row["epsilon"] == 1
        ),
    )


def subgroups(results: Results) -> str:
    rows = results["heads"]
    return table(
        ["Start", "Budget", *_SUBGROUPS.values()],
        (
            [STARTS[start], budget(row["epsilon"]), *(plain(row["subgroups"][name]) for name in _SUBGROUPS)]
            for start in distinct(rows, "start")
            for row in rows
            if row["start"] == start and row["epsilon"] in (1, None)
        ),
    )


def methods(results: Results) -> str:
    return table(
        ["Start", "Budget", "Trained", "AUROC", "Less the head alone", "Δ", "Dimension", "G"],
        (
            [
                STARTS[row["start"]],
                budget(row["epsilon"]),
                _FINETUNING[row["method"]],
                plain(row["score"]),
                interval_unless(row["method"] == "head", row["over_head"]),
                f"{row['displacement']['value']:.3g}",
                plain(row["effective_dimension"]["value"], 1),
                interval(row["utilisation_gap"]),
            ]
            for row in results["methods"]
        ),
    )


def refit(results: Results) -> str:
    def line(row: Row) -> list[str]:
        full = find(results["methods"], start=row["start"], epsilon=row["epsilon"], method="full")
        before, after = (one["utilisation_gap"]["value"] for one in (full, row))
        recovered = f"{row['over_full']['value'] / before:.0%}".replace("-", "−") if before > 0 else MISSING
        gain = interval(row["over_full"])
        return [STARTS[row["start"]], budget(row["epsilon"]), plain(before), plain(after), gain, recovered]

    header = ["Start", "Total", "G without refit", "G with it", "AUROC gained", "Share of G recovered"]
    return table(header, (line(row) for row in results["methods"] if row["method"] == "full_refit"))


def correlations(results: Results) -> str:
    rows = [row for row in results["methods"] if row["method"] != "head"]
    if len(rows) < _FEWEST_TO_CORRELATE:
        return f"With {len(rows)} runs that train the body, there are too few to correlate these with AUROC."
    names = {"displacement": "Δ", "effective_dimension": "the dimension", "utilisation_gap": "G"}
    scores = [row["score"] for row in rows]
    found = (
        f"{stats.spearmanr(scores, [row[key]['value'] for row in rows]).statistic:+.2f} with {name}"
        for key, name in names.items()
    )
    text = ", ".join(found).replace("-", "−")
    return f"Over the {len(rows)} runs that train the body, AUROC's Spearman correlation is {text}."


def plot(axes: Axes, results: Results) -> None:
    plot_against_epsilon(
        axes, [(STARTS[row["start"]], row["epsilon"], row["score"]) for row in results["heads"]]
    )

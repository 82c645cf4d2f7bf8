"""How metrics are named and written, in the terminal, the card and the report alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

FEW_CASES = 10
"""With fewer units than this on either side of a class, its intervals are too narrow."""


class Name(NamedTuple):
    short: str
    overall: str
    meaning: str


METRIC_NAMES = {
    "auroc": Name(
        "AUROC",
        "Macro AUROC",
        "The chance that a positive case scores above a negative one. 0.5 is guessing and 1 is perfect.",
    ),
    "auprc": Name(
        "AUPRC",
        "Macro AUPRC",
        "The area under precision against recall. Guessing gives the share of positives.",
    ),
    "average_precision": Name(
        "Average precision", "Mean average precision", "The same area, taken in steps at each positive case."
    ),
    "accuracy": Name("Accuracy", "Accuracy", "The share of decisions that are right."),
    "sensitivity": Name("Sensitivity", "Sensitivity", "The share of positive cases that are flagged."),
    "specificity": Name("Specificity", "Specificity", "The share of negative cases that are cleared."),
    "ppv": Name("PPV", "Positive predictive value", "The share of flagged cases that are positive."),
    "npv": Name("NPV", "Negative predictive value", "The share of cleared cases that are negative."),
    "brier": Name("Brier score", "Brier score", "The mean squared error of the chances. Lower is better."),
    "ece": Name(
        "Calibration error",
        "Calibration error (ECE)",
        "How far predicted chances are from observed rates. Lower is better.",
    ),
    "c_index": Name(
        "C-index",
        "C-index",
        "The chance that whoever has the event first was given the higher risk. 0.5 is guessing.",
    ),
    "null_brier": Name(
        "Null Brier score", "Brier score of one risk for all", "That of giving everybody the observed risk."
    ),
    "mean_risk": Name("Mean risk", "Mean predicted risk", "What the model expects of everybody together."),
    "observed_risk": Name(
        "Observed risk", "Observed risk", "By Kaplan and Meier, which allows for censoring."
    ),
    "rmse": Name(
        "RMSE", "Root mean squared error", "The typical error, in the label's own unit. Lower is better."
    ),
    "unit_rmse": Name(
        "RMSE by unit",
        "Root mean squared error, units counting equally",
        "The same, with each unit's error cut off at 3.5 public standard deviations of the label.",
    ),
    "mae": Name("MAE", "Mean absolute error", "Large errors count for less in this. Lower is better."),
    "r2": Name("R²", "R²", "The share of the labels' variance that is explained. 0 is guessing their mean."),
    "perplexity": Name(
        "Perplexity",
        "Perplexity",
        "Among how many tokens the model is, in effect, guessing. Lower is better.",
    ),
    "unit_perplexity": Name(
        "Perplexity by unit",
        "Perplexity, units counting equally",
        "The same, where someone who wrote little counts as much as someone who wrote a lot.",
    ),
}


def title_of(key: str, results: Mapping[str, Any]) -> str:
    """Only a mean over several classes is named as one."""
    name, is_mean = METRIC_NAMES[key], len(results.get("classes", ())) > 1
    return name.short if name.overall.startswith(("Macro", "Mean average")) and not is_mean else name.overall


def plain(value: float | None, *, like: float | None = None, signed: bool = False) -> str:
    """Three decimals for a rate and fewer for a large number, or as many as `like` would get."""
    if value is None:
        return "undefined"
    size = abs(value if like is None else like)
    decimals = 3 if size < 10 else 1 if size < 1000 else 0
    return f"{value:{'+' if signed else 'z'},.{decimals}f}".replace("-", "−")


def p_value(p: float | None) -> str:
    return "" if p is None else "p < 0.001" if p < 0.001 else f"p = {p:.{3 if p < 0.1 else 2}f}"


def as_range(found: Mapping[str, float | None], *, signed: bool = False) -> str:
    if found["value"] is None or found["low"] in (None, found["high"]):
        return ""
    low, high = (plain(found[end], like=found["value"], signed=signed) for end in ("low", "high"))
    return f"{low} or more" if found["high"] is None else f"{low} to {high}"


def with_range(found: Mapping[str, float | None]) -> str:
    return f"{plain(found['value'])} ({ends})" if (ends := as_range(found)) else plain(found["value"])


def what_it_bought(evaluation: Mapping[str, Any]) -> str:
    """The model beside its own backbone, on the same test units."""
    before, key = evaluation["before_finetuning"], evaluation["headline"]
    change = before["change"]
    if change["value"] is None:
        return "The test set is too small to say what finetuning bought."
    verdict = {
        "better": "Finetuning made the model better",
        "worse": "Finetuning made the model WORSE",
        "unclear": "Finetuning made no change, for better or worse, that this test set can tell from chance",
    }[before["verdict"]]
    ends = f" (95% interval {ends})" if (ends := as_range(change, signed=True)) else ""
    start, end = (plain(one["metrics"][key]["value"]) for one in (before, evaluation))
    return (
        f"{verdict}: {title_of(key, evaluation)} went from {start} to {end}, a change of "
        f"{plain(change['value'], signed=True)}{ends}."
    )

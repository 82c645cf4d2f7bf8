"""A table for each study of docs/results.md, from its results file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from scipy import stats

from experiments.harness.markdown import MISSING, budget, interval, plain, table
from experiments.harness.mixtures.methods import METHODS

Row = dict[str, Any]
Results = dict[str, Any]

STARTS = {
    "random": "random",
    "imagenet": "ImageNet",
    "self_supervised": "DINOv2",
    "xrays_dp": "X-rays, with DP",
    "xrays": "X-rays",
}
_FINETUNING = {"head": "head", "lora": "LoRA", "full": "full", "full_refit": "full, then refit"}
_FEWEST_TO_CORRELATE = 8
_HOSPITALS = {"nih": "NIH", "kermany": "Kermany"}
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


class MissingRow(LookupError):
    """The study was run without this part."""


def find(rows: Iterable[Row], **wanted: object) -> Row:
    for row in rows:
        if all(row[key] == value for key, value in wanted.items()):
            return row
    raise MissingRow(wanted)


def rare(results: Results) -> str:
    def line(row: Row) -> list[str]:
        gaps = (_unless(row["method"] == name, row[f"over_{name}"]) for name in ("uniform", "not_private"))
        by_target = map(plain, row["by_target"].values())
        return [
            f"{row['records']:,}",
            METHODS[row["method"]],
            *by_target,
            plain(row["score"]),
            *gaps,
            plain(row["largest_weight"], 2),
        ]

    rows = results["rows"]
    header = ["Records", "Mixture", *rows[0]["by_target"], "Mean", "Less uniform", "Less without privacy"]
    return table([*header, "Largest weight"], map(line, rows))


def prior_and_learning(results: Results) -> str:
    rows = [row for row in results["rows"] if row["scope"] == "all"]
    parts = {
        "the prior alone, over uniform": ("namesake", "uniform"),
        "learning alone, over uniform: parallel": ("learned", "uniform"),
        "learning alone, over uniform: sequential": ("learned_sequential", "uniform"),
        "learning, over the prior: parallel": ("namesake_learned", "namesake"),
        "learning, over the prior: sequential": ("namesake_learned_sequential", "namesake"),
        "learning without privacy, over the prior": ("not_private", "namesake"),
    }
    epsilons = _distinct(rows, "epsilon")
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


def recipe(results: Results) -> str:
    apart, together = (f"{results[key]:g}" for key in ("epsilon_of_all_runs", "epsilon"))
    steps = {
        "published": ("the published recipe", "image", apart),
        "probes": ("linear probes for trained proxies", "image", apart),
        "adaptive_rule": ("our step rule for plain clipped DP-SGD", "image", apart),
        "per_patient": ("a guarantee for each patient", "patient", apart),
        "one_budget": ("the findings' runs share one budget", "patient", together),
        "one_backbone": ("one run and one backbone for all findings", "patient", together),
        "prior": ("a start from the label of the same name", "patient", together),
    }
    return table(
        ["Step", "Unit", "ε of all findings", "AUROC", "Change"],
        (
            [*steps[row["step"]], plain(row["score"]), _unless(not index, row["over_previous"])]
            for index, row in enumerate(results["rows"])
        ),
    )


def composition(results: Results) -> str:
    rows, names = results["rows"], {"xrays": "X-rays", "fashion": "Fashion-MNIST"}

    def line(row: Row) -> list[str]:
        same = {"data": row["data"], "units": row["units"]}
        uniform = find(rows, composition="uniform", **same)
        parallel = find(rows, composition="parallel", share=row["share"], **same)
        gains = map(interval, (parallel["over_uniform"], row["over_uniform"], row["over_parallel"]))
        return [names[row["data"]], f"{row['units']:,}", f"{row['share']:g}", plain(uniform["score"]), *gains]

    header = ["Data", "Units", "Share", "Uniform", "Parallel, less it", "Sequential, less it"]
    return table(
        [*header, "Sequential less parallel"],
        (line(row) for row in rows if row["composition"] == "sequential"),
    )


def proxy_budget(results: Results) -> str:
    names = {"probe": "linear probe", "uniform": "none: uniform weights", "1": "1 epoch"}
    return table(
        ["Proxy", "AUROC", "Less uniform", "Cosine", "Cosine without privacy"],
        (
            [
                names.get(row["proxy"], f"{row['proxy']} epochs"),
                plain(row["score"]),
                _unless(row["proxy"] == "uniform", row["over_uniform"]),
                *(plain(row[key], 2) for key in ("cosine", "cosine_without_privacy")),
            ]
            for row in results["rows"]
        ),
    )


def heads(results: Results) -> str:
    rows = results["heads"]
    epsilons = _distinct(rows, "epsilon")
    contrasts = {"self_supervised": "objective contrast", "xrays": "domain contrast"}

    def line(title: str, start: str, cell: Callable[[Row], str]) -> list[str]:
        return [title, *(cell(find(rows, start=start, epsilon=epsilon)) for epsilon in epsilons)]

    starts = _distinct(rows, "start")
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
            for start in _distinct(rows, "start")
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
                _unless(row["method"] == "head", row["over_head"]),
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


def architectures(results: Results) -> str:
    rows = results["rows"]
    epsilons = _distinct(rows, "epsilon")

    def line(model: str) -> list[object]:
        own = find(rows, model=model, epsilon=1)
        scores = (plain(find(rows, model=model, epsilon=epsilon)["score"]) for epsilon in epsilons)
        return [
            model,
            f"{own['parameters'] / 1e6:.1f} M",
            own["pixels"],
            *scores,
            interval(own["over_no_privacy"]),
        ]

    header = ["Body", "Parameters", "Pixels", *map(budget, epsilons), "ε = 1 less no privacy"]
    return table(header, map(line, _distinct(rows, "model")))


def hospitals(results: Results) -> str:
    return table(
        ["Trained at", "Budget", "Own hospital", "The other", "Difference"],
        (
            [
                _HOSPITALS[row["trained_at"]],
                budget(row["epsilon"]),
                plain(row["own_hospital"]),
                plain(row["score"]),
                interval(row["over_own_hospital"]),
            ]
            for row in results["rows"]
        ),
    )


def _distinct(rows: Sequence[Row], key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in rows))


def _unless(is_the_reference: bool, difference: Row) -> str:
    return "" if is_the_reference else interval(difference)

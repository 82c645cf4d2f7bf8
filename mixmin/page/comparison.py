"""Several runs side by side."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from scipy.stats import spearmanr

from mixmin.evaluation.bootstrap import Estimate, number
from mixmin.evaluation.measure import Entries
from mixmin.evaluation.significance import hanley_mcneil_p
from mixmin.page.runs import EvaluatedRun

_FEWEST_RUNS = 3
_GEOMETRY = {
    "displacement": "Displacement",
    "effective_dimension": "Effective dimension",
    "utilisation_gap": "Utilisation gap",
}


@dataclass(frozen=True)
class Pair:
    """The first run less another, or why they cannot be paired."""

    other: EvaluatedRun
    obstacle: str | None = None
    overall: Entries = field(default_factory=dict)
    classes: dict[str, Entries] = field(default_factory=dict)


@dataclass(frozen=True)
class Series:
    """Runs that differ in ε, and those of the same kind without privacy and without private data."""

    name: str
    private: list[EvaluatedRun]
    plain: list[EvaluatedRun]
    public: list[EvaluatedRun]

    @property
    def points(self) -> list[tuple[float, float]]:
        return [(_epsilon(run), run.headline["value"]) for run in self.private]


def pair(first: EvaluatedRun, other: EvaluatedRun) -> Pair:
    one, two = first.evaluation, other.evaluation
    if one["inputs"]["test_records"] != two["inputs"]["test_records"]:
        return Pair(
            other, "their test records differ; runs share them if they share a ledger and private.name"
        )
    if one.get("num_tokens") != two.get("num_tokens"):
        return Pair(
            other, "they cut the text into different tokens, so their perplexities are on different scales"
        )
    classes = {}
    for column, (name, own) in enumerate(one.get("classes", {}).items()):
        parts = first.parts[column], other.parts[column]
        classic = hanley_mcneil_p(*parts, own["num_positives"], own["num_negatives"])
        classes[name] = _tested(parts[0] - parts[1]) | {"hanley_mcneil": number(classic)}
    return Pair(other, None, _tested((first.parts - other.parts).macro()), classes)


def against_epsilon(runs: Sequence[EvaluatedRun]) -> list[Series]:
    """Of the runs on the first one's data. Nothing, unless they have more than one ε."""
    alike = [
        run
        for run in _with_the_same_metric(runs)
        if run.evaluation["run"]["data_set"] == runs[0].evaluation["run"]["data_set"]
    ]
    epsilons = set(map(_epsilon, alike))
    if len(epsilons) < 2 or epsilons <= {0, math.inf}:
        return []
    settings = [run.evaluation["run"] for run in alike]
    varied = [key for key in ("mixture", "model", "finetune") if len({own[key] for own in settings}) > 1]
    kinds: dict[str, list[EvaluatedRun]] = {}
    for run, own in zip(alike, settings, strict=True):
        kinds.setdefault(", ".join(f"{key} {own[key] or 'default'}" for key in varied), []).append(run)
    return [
        Series(
            name,
            sorted((run for run in own if 0 < _epsilon(run) < math.inf), key=_epsilon),
            [run for run in own if _epsilon(run) == math.inf],
            [run for run in own if _epsilon(run) == 0],
        )
        for name, own in kinds.items()
    ]


def correlations(runs: Sequence[EvaluatedRun]) -> list[Entries]:
    """Spearman's ρ of each measure of geometry with the headline. None where either does not vary."""
    found = []
    for key, name in _GEOMETRY.items():
        points = [
            (value, run.headline["value"])
            for run in _with_the_same_metric(runs)
            if (value := (run.evaluation["geometry"] or {}).get(key, {}).get("value")) is not None
        ]
        if len(points) >= _FEWEST_RUNS:
            # Rounded, since the same features may be summed in another order.
            columns = [[float(f"{value:.6g}") for value in column] for column in zip(*points, strict=True)]
            varies = all(len(set(column)) > 1 for column in columns)
            rho = float(spearmanr(*columns).statistic) if varies else None
            found.append({"name": name, "rho": rho, "num_runs": len(points)})
    return found


def _with_the_same_metric(runs: Sequence[EvaluatedRun]) -> list[EvaluatedRun]:
    headline = runs[0].evaluation["headline"]
    return [
        run for run in runs if run.evaluation["headline"] == headline and run.headline["value"] is not None
    ]


def _epsilon(run: EvaluatedRun) -> float:
    return math.inf if run.statement["epsilon"] is None else float(run.statement["epsilon"])


def _tested(difference: Estimate) -> Entries:
    return difference.as_json() | {"p": number(difference.p_value())}

"""The metrics of a classifier, for each class and over all."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from mixmin.evaluation.bootstrap import (
    Array,
    Estimate,
    Statistic,
    Z,
    bootstrap,
    number,
    ratio,
    tally,
    with_interval,
)
from mixmin.evaluation.calibration import calibration_of, decision_curve
from mixmin.evaluation.curves import roc_points
from mixmin.evaluation.measure import Entries, HeldOut, Publish, Scored
from mixmin.evaluation.published import from_histograms, public_edges
from mixmin.evaluation.ranking import Rankings
from mixmin.evaluation.thresholds import youden_thresholds
from mixmin.privacy.metrics import noisy_histograms
from proxies.probe import LinearProbe

_CALIBRATION_BINS = 10
_PLAIN_METRICS = (
    "auroc",
    "auprc",
    "average_precision",
    "accuracy",
    "sensitivity",
    "specificity",
    "ppv",
    "npv",
    "brier",
)


@dataclass(frozen=True)
class Classification:
    """Judges outputs that are each class's probability."""

    classes: tuple[str, ...]
    exclusive: bool
    sensitivity: float = 0.9
    """What the released `sensitive` threshold must reach."""
    headline = "auroc"
    higher_is_better = True

    def assess(self, scored: Scored, held_out: HeldOut, resamples: int) -> tuple[Entries, Estimate]:
        decisions, thresholds, origin = self._decisions(scored, held_out)
        rankings = Rankings(scored.labels, scored.outputs, scored.owners, scored.num_units, precision=True)
        averages = _averages(scored, decisions)
        found = bootstrap(lambda counts: rankings(counts) | averages(counts), scored.num_units, resamples)
        aurocs, evidence = found["auroc"], self.evidence(scored)
        classes = {
            name: {
                "num_positives": int((labels == 1).sum()),
                "num_negatives": int((labels == 0).sum()),
                "fewest_units": int(evidence[column]),
                "threshold": number(thresholds[column]),
                "metrics": _metrics(found, np.array([column])),
                "roc": roc_points(labels, scores),
                **calibration_of(labels, scores, scored.owners),
                "decision_curve": decision_curve(
                    scores[labels >= 0], partial(_share_of, labels[labels >= 0])
                ),
            }
            for column, (name, labels, scores) in enumerate(
                zip(self.classes, scored.labels.T, scored.outputs.T, strict=True)
            )
        }
        overall = _metrics(found, np.flatnonzero(~np.isnan(aurocs.value)))
        if self.exclusive:
            overall["accuracy"] = found["top_accuracy"].as_json()
        entries = {
            "macro_auroc": overall["auroc"]["value"],
            "auroc": dict(zip(self.classes, map(number, aurocs.value), strict=True)),
            "metrics": overall,
            "thresholds_from": origin,
            "classes": classes,
        }
        return entries, aurocs

    def calibration(self, scored: Scored) -> dict[str, Entries]:
        columns = zip(self.classes, scored.labels.T, scored.outputs.T, strict=True)
        return {name: calibration_of(labels, risks, scored.owners) for name, labels, risks in columns}

    def parts(self, scored: Scored) -> Callable[[Array], Array]:
        rankings = Rankings(scored.labels, scored.outputs, scored.owners, scored.num_units)
        return lambda counts: rankings(counts)["auroc"]

    def part_names(self) -> tuple[str, ...]:
        return self.classes

    def evidence(self, scored: Scored) -> Array:
        return np.array(
            [
                min(len(np.unique(scored.owners[labels == truth])) for truth in (0, 1))
                for labels in scored.labels.T
            ]
        )

    def probe(self, training: Callable[[], tuple[Array, Array]]) -> Callable[[Array], Array]:
        probe = LinearProbe()
        probe.fit(*training())
        return probe.scores

    def publisher(self, public_outputs: Array, expected_units: float | None) -> Publish:
        edges = public_edges(public_outputs, expected_units)
        return lambda scored, mechanism, key: from_histograms(
            noisy_histograms(scored.outputs, scored.labels, scored.owners, edges, mechanism, key),
            edges,
            self.classes,
            self.sensitivity,
        )

    def _decisions(self, scored: Scored, held_out: HeldOut) -> tuple[Array, Array, str]:
        """1, 0, or -1 where no threshold could be chosen; each class's threshold; and its origin."""
        if self.exclusive:
            decisions = np.eye(len(self.classes), dtype=np.int8)[scored.outputs.argmax(axis=1)]
            return decisions, np.full(len(self.classes), np.nan), "likeliest_class"
        # A threshold that was chosen on the test set would flatter itself there.
        other = held_out()
        thresholds = (
            youden_thresholds(other.labels, other.outputs) if other else np.full(len(self.classes), np.nan)
        )
        return np.where(np.isnan(thresholds), -1, scored.outputs >= thresholds), thresholds, "held_out"


def _share_of(labels: Array, chosen: Array) -> float:
    return float(labels[chosen].mean())


def _metrics(found: dict[str, Estimate], columns: Array) -> dict[str, dict[str, float | None]]:
    """The means over some classes."""
    metrics = {name: found[name][columns].macro().as_json() for name in _PLAIN_METRICS}
    # Noise alone raises ECE, and raises its resamples again, so their percentiles would miss a good model's.
    # By the triangle inequality it is raised by no more than the bins' summed error.
    ece, error = found["ece"][columns].macro(), found["ece_error"][columns].macro()
    usable = ece.resampled[~np.isnan(ece.resampled)]
    high = ece.value + Z * usable.std() if len(usable) else np.nan
    return metrics | {"ece": with_interval(ece.value, np.maximum(0, ece.value - error.interval()[1]), high)}


def _averages(scored: Scored, decisions: Array) -> Statistic:
    """The metrics that are ratios of sums over records."""
    rows, columns = np.nonzero(scored.labels >= 0)
    truth, chance, decided = (table[rows, columns] for table in (scored.labels, scored.outputs, decisions))
    num_classes, owners = scored.labels.shape[1], scored.owners[rows]

    def by_class(kinds: Array, num_kinds: int, values: Array) -> Callable[[Array], Array]:
        shape = (num_kinds * num_classes, scored.num_units)
        matrix = tally(kinds * num_classes + columns, owners, shape, values.astype(np.float64))
        return lambda counts: (matrix @ counts).reshape(num_kinds, num_classes, -1)

    outcomes = by_class(np.where(decided < 0, 4, 2 * truth + decided).astype(np.intp), 5, np.ones(len(rows)))
    squares = by_class(np.zeros_like(rows), 1, (chance - truth) ** 2)
    bins = np.minimum(chance * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(np.intp)
    residuals = by_class(bins, _CALIBRATION_BINS, chance - truth)
    once = np.ones((scored.num_units, 1))
    observed = ratio(residuals(once), outcomes(once).sum(axis=0))

    def statistic(counts: Array) -> dict[str, Array]:
        counts = counts.astype(np.float64)
        cleared, alarmed, missed, caught, undecided = outcomes(counts)
        num_decided = cleared + alarmed + missed + caught
        by_bin = ratio(residuals(counts), num_decided + undecided)
        return {
            "accuracy": ratio(cleared + caught, num_decided),
            "top_accuracy": ratio(caught.sum(axis=0), (caught + missed).sum(axis=0)),
            "sensitivity": ratio(caught, caught + missed),
            "specificity": ratio(cleared, cleared + alarmed),
            "ppv": ratio(caught, caught + alarmed),
            "npv": ratio(cleared, cleared + missed),
            "brier": ratio(squares(counts)[0], num_decided + undecided),
            "ece": np.abs(by_bin).sum(axis=0),
            "ece_error": np.abs(by_bin - observed).sum(axis=0),
        }

    return statistic

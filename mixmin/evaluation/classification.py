"""The metrics of a classifier, for each class and over all."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from mixmin.evaluation.bootstrap import Array, Estimate, Statistic, bootstrap, number, ratio, tally
from mixmin.evaluation.measure import Scored
from mixmin.evaluation.ranking import Rankings
from mixmin.evaluation.thresholds import cross_fitted_thresholds, youden_thresholds

_CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Classification:
    """Judges outputs that are each class's probability."""

    classes: tuple[str, ...]
    exclusive: bool
    headline = "macro_auroc"

    def assess(
        self, scored: Scored, held_out: Scored | None, resamples: int
    ) -> tuple[dict[str, Any], Estimate]:
        rankings = Rankings(scored.labels, scored.outputs, scored.owners, scored.num_units, precision=True)
        averages = _averages(scored, self._decisions(scored, held_out))
        found = bootstrap(lambda counts: rankings(counts) | averages(counts), scored.num_units, resamples)
        classes = {
            name: {
                "num_positives": int((scored.labels[:, column] == 1).sum()),
                "num_negatives": int((scored.labels[:, column] == 0).sum()),
                "metrics": {metric: estimate[column].as_json() for metric, estimate in found.items()},
            }
            for column, name in enumerate(self.classes)
        }
        return {
            self.headline: number(found["auroc"].macro().value),
            "auroc": dict(zip(self.classes, map(number, found["auroc"].value), strict=True)),
            "metrics": {metric: estimate.macro().as_json() for metric, estimate in found.items()},
            "classes": classes,
        }, found["auroc"]

    def _decisions(self, scored: Scored, held_out: Scored | None) -> Array:
        """1, 0, or -1 where no threshold could be chosen."""
        if self.exclusive:
            return np.eye(len(self.classes), dtype=np.int8)[scored.outputs.argmax(axis=1)]
        thresholds = (
            youden_thresholds(held_out.labels, held_out.outputs)
            if held_out
            else cross_fitted_thresholds(scored)
        )
        return np.where(np.isnan(thresholds), -1, scored.outputs >= thresholds)


def _averages(scored: Scored, decisions: Array) -> Statistic:
    """The metrics that are ratios of sums over records."""
    rows, columns = np.nonzero(scored.labels >= 0)
    truth, chance, decided = (table[rows, columns] for table in (scored.labels, scored.outputs, decisions))
    num_classes, owners = scored.labels.shape[1], scored.owners[rows]

    def by_class(kinds: Array, num_kinds: int, values: Array) -> Any:
        shape = (num_kinds * num_classes, scored.num_units)
        matrix = tally(kinds * num_classes + columns, owners, shape, values.astype(np.float64))
        return lambda counts: (matrix @ counts).reshape(num_kinds, num_classes, -1)

    outcomes = by_class(np.where(decided < 0, 4, 2 * truth + decided).astype(np.intp), 5, np.ones(len(rows)))
    squares = by_class(np.zeros_like(rows), 1, (chance - truth) ** 2)
    bins = np.minimum(chance * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(np.intp)
    residuals = by_class(bins, _CALIBRATION_BINS, chance - truth)

    def statistic(counts: Array) -> dict[str, Array]:
        counts = counts.astype(np.float64)
        cleared, alarmed, missed, caught, undecided = outcomes(counts)
        num_decided = cleared + alarmed + missed + caught
        return {
            "accuracy": ratio(cleared + caught, num_decided),
            "sensitivity": ratio(caught, caught + missed),
            "specificity": ratio(cleared, cleared + alarmed),
            "brier": ratio(squares(counts)[0], num_decided + undecided),
            "ece": ratio(np.abs(residuals(counts)).sum(axis=0), num_decided + undecided),
        }

    return statistic

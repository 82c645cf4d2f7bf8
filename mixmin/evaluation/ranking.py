"""Metrics of how scores rank the positives against the negatives. Labels are 1, 0, or -1 for unknown."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from mixmin.errors import InputError
from mixmin.evaluation.bootstrap import RESAMPLES, Array, Estimate, bootstrap, owners_of, ratio, tally


class Ranking:
    """One class's records, sorted once. Only the positives' scores are steps of a curve, and they are few."""

    def __init__(self, labels: Array, scores: Array, owners: Array, num_units: int) -> None:
        positive, negative = labels == 1, labels == 0
        levels, level_of = np.unique(-scores[positive], return_inverse=True)
        shape = (len(levels) + 1, num_units)
        passed = np.searchsorted(levels, -scores[negative], side="right")
        tied = passed > np.searchsorted(levels, -scores[negative], side="left")
        self._positives = tally(level_of, owners[positive], (len(levels), num_units))
        self._entering = tally(passed, owners[negative], shape)
        self._tied = tally(passed[tied] - 1, owners[negative][tied], (len(levels), num_units))

    def metrics(self, counts: Array, *, precision: bool = False) -> dict[str, Array]:
        """AUROC, and with `precision` the two areas under the precision-recall curve."""
        hits, above = self._positives @ counts, _running_total(self._entering @ counts)
        above, num_negatives, num_positives = above[:-1], above[-1], hits.sum(axis=0)
        tied = self._tied @ counts if self._tied.nnz else None
        misordered = _dot(hits, above if tied is None else above + tied / 2)
        found = {"auroc": 1 - ratio(misordered, num_positives * num_negatives)}
        if precision:
            caught = _running_total(hits.copy())
            after = caught / np.maximum(caught + (above if tied is None else above + tied), 1)
            caught -= hits
            before = np.where(caught + above > 0, caught / np.maximum(caught + above, 1), 1)
            defined = num_positives * (num_negatives > 0)
            found["average_precision"] = ratio(_dot(hits, after), defined)
            found["auprc"] = ratio(_dot(hits, before + after) / 2, defined)
        return found


class Rankings:
    """All classes. Called with counts, it gives each metric as [classes, resamples]."""

    def __init__(
        self, labels: Array, scores: Array, owners: Array, num_units: int, *, precision: bool = False
    ) -> None:
        self._classes = [Ranking(y, s, owners, num_units) for y, s in zip(labels.T, scores.T, strict=True)]
        self._precision = precision

    def __call__(self, counts: Array) -> dict[str, Array]:
        rows = [ranking.metrics(counts, precision=self._precision) for ranking in self._classes]
        return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def auroc(labels: ArrayLike, scores: ArrayLike) -> Array:
    """Each class's AUROC from [records, classes], and NaN for one without positives or without negatives."""
    labels, scores = _tables(labels, scores)
    everyone = np.zeros(len(labels), dtype=np.intp)
    return Rankings(labels, scores, everyone, 1)(np.ones((1, 1)))["auroc"][:, 0]


def macro_auroc(labels: ArrayLike, scores: ArrayLike) -> float:
    """The mean over the classes that are defined."""
    values = auroc(labels, scores)
    return float(Estimate(values, values[:, None]).macro().value)


def bootstrap_auroc(
    labels: ArrayLike, scores: ArrayLike, units: ArrayLike | None = None, *, resamples: int = RESAMPLES
) -> Estimate:
    """Each class's AUROC, resampling the `units` that the records belong to."""
    labels, scores = _tables(labels, scores)
    owners, num_units = owners_of(units, len(labels))
    return bootstrap(Rankings(labels, scores, owners, num_units), num_units, resamples)["auroc"]


def _tables(labels: ArrayLike, scores: ArrayLike) -> tuple[Array, Array]:
    labels, scores = np.asarray(labels), np.asarray(scores, dtype=np.float64)
    if labels.shape != scores.shape or labels.ndim not in (1, 2) or not labels.size:
        raise InputError(f"labels {labels.shape} and scores {scores.shape} must both be [records, classes]")
    if np.isnan(scores).any():
        raise InputError("some scores are NaN, and cannot be ranked")
    if not np.isin(labels, (1, 0, -1)).all():
        raise InputError("labels must be 1, 0, or -1 for unknown, with a column for each class")
    return labels.reshape(len(labels), -1), scores.reshape(len(labels), -1)


def _running_total(rows: Array) -> Array:
    return np.cumsum(rows, axis=0, out=rows)


def _dot(left: Array, right: Array) -> Array:
    return np.asarray(np.einsum("lr,lr->r", left, right))

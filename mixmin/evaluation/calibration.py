"""Whether predicted risks can be taken at their word, and whether acting on them does good."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
from scipy.special import expit, logit

from mixmin.evaluation.bootstrap import Array, Z, tally, with_interval
from mixmin.evaluation.measure import Entries

_MOST_GROUPS, _DECISION_POINTS, _NEWTON_STEPS = 10, 40, 25
_SUREST = 1e-6


def calibration_of(labels: Array, risks: Array, owners: Array) -> Entries:
    """Of one class. Points are a group's mean risk, its share of positives, and Wilson's interval of that.

    The slope is that of a logistic regression on the risks' log-odds, and the intercept is its only term when
    the slope is held at 1 (Van Calster et al., 2016).
    """
    labels, risks, owners = (own[labels >= 0] for own in (labels, risks, owners))
    points = [rounded((risks[own].mean(), *_share(labels[own]))) for own in groups_by_risk(risks, 25)]
    logits, ones = logit(risks.clip(_SUREST, 1 - _SUREST)), np.ones(len(risks))
    return {
        "calibration": points,
        "slope": _last_term(np.stack([ones, logits], axis=1), 0 * ones, labels, owners),
        "intercept": _last_term(ones[:, None], logits, labels, owners),
    }


def groups_by_risk(risks: Array, smallest: int) -> list[Array]:
    if not len(risks):
        return []
    count = int(np.clip(len(risks) // smallest, 1, _MOST_GROUPS))
    groups = np.searchsorted(np.quantile(risks, np.arange(1, count) / count), risks)
    return [groups == group for group in np.unique(groups)]


def decision_curve(risks: Array, observed: Callable[[Array], float]) -> list[list[float]]:
    """Triples of a threshold, the net benefit of acting on those above it, and that of acting on all (Vickers
    and Elkin, 2006). `observed` gives the true risk of some records."""
    if not len(risks) or not (overall := observed(np.ones(len(risks), dtype=np.bool_))) > 0:
        return []
    points = []
    for threshold in np.linspace(0, min(max(np.quantile(risks, 0.98), 2 * overall), 0.9), _DECISION_POINTS):
        chosen, odds = risks >= threshold, threshold / (1 - threshold)
        risk = observed(chosen) if chosen.any() else 0.0
        points.append((threshold, chosen.mean() * (risk - (1 - risk) * odds), overall - (1 - overall) * odds))
    return [rounded(point) for point in points if np.isfinite(point).all()]


def rounded(values: Iterable[float]) -> list[float]:
    return [round(float(value), 4) for value in values]


def _share(labels: Array) -> tuple[float, float, float]:
    share, added = float(labels.mean()), Z**2 / len(labels)
    error = np.sqrt(added * (share * (1 - share) + added / 4))
    return share, (share + added / 2 - error) / (1 + added), (share + added / 2 + error) / (1 + added)


def _last_term(terms: Array, offsets: Array, labels: Array, owners: Array) -> dict[str, float | None]:
    """With a sandwich interval, which allows for a unit's several records."""
    weights = np.zeros(terms.shape[1])
    for _ in range(_NEWTON_STEPS if len(np.unique(labels)) == 2 and terms[:, -1].any() else 0):
        fitted = expit(offsets + terms @ weights)
        inverse = np.linalg.pinv(terms.T * (fitted * (1 - fitted)) @ terms)
        scores = terms * (labels - fitted)[:, None]
        weights += (step := inverse @ scores.sum(axis=0)).clip(-2, 2)
        if np.abs(step).max() < 1e-8 and np.linalg.matrix_rank(inverse) == len(weights):
            by_unit = tally(owners, np.arange(len(owners)), (owners.max() + 1, len(owners))) @ scores
            error = Z * np.linalg.norm(by_unit @ inverse[-1])
            return with_interval(weights[-1], weights[-1] - error, weights[-1] + error)
    return with_interval(np.nan, np.nan, np.nan)

"""A release's trade-off curve, and where the audits' attacks lie under it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mixmin.evaluation.measure import Entries
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.plan import Query
from mixmin.privacy.split import Split
from mixmin.privacy.trade_off import TradeOff, trade_off

# A statement names partitions without their sizes, and only their overlaps matter.
_SPLIT = Split(0.25, 0.25, 0.25)
# Closest at the left, where the curve is steep.
_RATES = np.linspace(0, 1, 81) ** 3
_MEASURED_AT = (0.01, 0.1, 0.25, 0.4, 0.55, 0.7, 0.85)
_SAME_CURVE = 0.01


@dataclass(frozen=True)
class Attacks:
    """One audit's, each as a false-positive and a true-positive rate."""

    audit: str
    limits: list[tuple[float, float]]
    """What the attacks reach at least, with the audit's confidence."""
    measured: list[tuple[float, float]]
    """Of the attacks that have no such limits."""


def stated_trade_off(statement: Entries) -> TradeOff:
    """From the mechanisms, which every version's privacy.json lists."""
    queries = [
        Query(
            one["name"],
            one["partition"],
            _SPLIT[one["partition"]],
            GaussianMechanism(
                one["noise_multiplier"], one["sample_rate"], one["steps"], one.get("failure", 0)
            ),
        )
        for one in statement["mechanisms"]
    ]
    again = [earlier for earlier in statement["starts_from"] if earlier["same_data"]]
    return trade_off(
        queries, [(math.inf if one["epsilon"] is None else one["epsilon"], one["delta"]) for one in again]
    )


def curve_points(curve: TradeOff) -> list[tuple[float, float]]:
    return list(zip(_RATES.tolist(), curve.tpr(_RATES).tolist(), strict=True))


def attacks_under(curve: TradeOff, audits: Mapping[str, Entries]) -> list[Attacks]:
    """An audit with looser settings than the release's says nothing about this curve, and is left out."""
    found = []
    for name, audit in audits.items():
        rates = audit.get("false_positive_rates")
        if rates and np.all(audit["allowed_roc"] <= curve.tpr(rates) + _SAME_CURVE):
            limits = [(row["point"]["fpr"], row["point"]["tpr"]) for row in audit["rows"] if row.get("point")]
            measured = [
                (rate, float(np.interp(rate, rates, row["roc"])))
                for row in audit["rows"]
                if not row.get("point")
                for rate in _MEASURED_AT
            ]
            found.append(Attacks(name, limits, measured))
    return found

"""A canary against the step that finds what a table's columns hold, in many runs on a made-up table."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from audit.claim import Claim
from audit.evidence import Finding, IndependentRuns
from audit.options import Options
from audit.verdict import judge
from mixmin.errors import InputError
from mixmin.privacy.accounting import epsilon_spent
from mixmin.privacy.columns import Cells, Found, find_columns, threshold
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.plan import RANGES, plan_run
from mixmin.progress import track

_RECORDS_OF_THE_CANARY, _FEWEST_OTHERS = 40, 100


def play(budget: dict[str, Any], options: Options, seed: int | None = None) -> dict[str, Any]:
    """The claim is that of this one mechanism, as a run of this `budget` plans it. The canary is a unit of
    many records, whose category is its own, a common one, or a number where the others' cells are empty."""
    if budget["epsilon"] == math.inf:
        raise InputError("an audit needs a finite --epsilon")
    shares: dict[str, Any] = {
        "sample_rate": 1,
        "weights_share": 0.0,
        "validation_share": 0.0,
        "test_share": 0.0,
    }
    plan = plan_run(
        **budget | shares,
        composition="sequential",
        needs_count=False,
        needs_ranges=True,
    )
    mechanism, key = (
        plan.query(RANGES).mechanism,
        SecretKey.generate() if seed is None else SecretKey.insecure(seed),
    )
    others = max(round(2 * threshold(mechanism)), _FEWEST_OTHERS)

    def found(value: str | float, own: GaussianMechanism, run: int, *, present: bool) -> Found:
        size = _RECORDS_OF_THE_CANARY * present
        owners = np.minimum(np.arange(others + size), others)
        if isinstance(value, str):
            cells = Cells(np.full(len(owners), np.inf), ["common"] * others + [value] * size, "category")
        else:
            cells = Cells(np.where(owners % 2 * (owners < others), np.nan, value), (), "number")
        return next(find_columns([cells], owners, 4 * others, own, key.derive(str(value), run, present)))

    def finding(name: str, value: str | float) -> Finding:
        exact = GaussianMechanism(0, 1, 1)
        middle = sum(found(value, exact, 0, present=one).filled for one in (False, True)) / 2

        def runs(own: GaussianMechanism) -> IndependentRuns:
            both = (
                [found(value, own, run, present=one) for run in track(range(options.runs), name)]
                for one in (False, True)
            )
            return IndependentRuns.of(
                *(
                    np.array([1.0 if "own" in one.categories else one.filled - middle for one in side])
                    for side in both
                )
            )

        return Finding(name, "what is found", runs(mechanism), runs(exact))

    findings = [
        finding("a category of its own", "own"),
        finding("a common category", "common"),
        finding("a number", 7.0),
    ]
    claim = Claim(epsilon_spent([mechanism], budget["delta"]), budget["delta"], [[mechanism]])
    return {"format": 1, "game": "columns", "data": "made up"} | judge(findings, claim, options.confidence)

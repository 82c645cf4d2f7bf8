"""The headline for each group of people, and the gaps between the groups."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from mixmin.data import cells
from mixmin.data.tables.values import MISSING_WORDS
from mixmin.errors import InputError
from mixmin.evaluation.bootstrap import CONFIDENCE, Array, Estimate, bootstrap, number, with_interval
from mixmin.evaluation.measure import Entries, Measure, Scored

FEWEST_UNITS, FEWEST_CASES = 30, 5
"""A group is too small below this many units, or with no class that has this many with it and without it."""
_AGE_BANDS = (40.0, 70.0)
_MOST_GROUPS, _MOST_CODES = 20, 10
_MISSING = MISSING_WORDS | {"unknown", "?"}


def groups_of(column: str, values: Array, edges: Sequence[float] = ()) -> dict[str, Array]:
    """Each group's name and its records. A record without a value is in none."""
    folded = np.array([cells.folded(value) for value in values], dtype=object)
    present = np.array([value not in _MISSING for value in folded], dtype=np.bool_)
    numbers = np.array([_number(value) for value in values])
    known = numbers[~np.isnan(numbers)]
    if edges and present.any() and not len(known):
        raise InputError(f"evaluation.bands.{column}: the column holds no numbers")
    is_age = re.search(r"(?i:(?<![a-z])age(?![a-z]))|[a-z]Age(?![a-z])", column) is not None
    if edges or (len(known) > 0.9 * present.sum() and (is_age or len(set(known)) > _MOST_CODES)):
        thirds = () if edges else np.unique(np.quantile(known, (1 / 3, 2 / 3), method="higher")).tolist()
        return _bands(numbers, edges or (_AGE_BANDS if is_age else thirds))

    commonest = sorted(name for name, _ in Counter(folded[present]).most_common(_MOST_GROUPS))
    groups = {str(values[np.argmax(folded == name)]): folded == name for name in commonest}
    others = present & ~np.isin(folded, commonest)
    return groups | ({"(all others)": others} if others.any() else {})


def compare_groups(measure: Measure, scored: Scored, groups: dict[str, Array], resamples: int) -> Entries:
    """All groups are judged on the same classes: those that every group of some size has enough cases of."""
    members = {name: scored.select(chosen) for name, chosen in groups.items()}
    parts = {name: measure.parts(own) for name, own in members.items()}
    found = bootstrap(
        lambda counts: {name: part(counts) for name, part in parts.items()}, scored.num_units, resamples
    )
    compared, shared = _comparable(measure, members)
    means = {name: _mean_over(estimate, shared) for name, estimate in found.items()}
    ranked = sorted(compared, key=lambda name: float(means[name].value), reverse=not measure.higher_is_better)
    names = measure.part_names()
    return {
        "groups": {
            name: own.sizes()
            | means[name].as_json()
            | {
                "too_small": name not in compared,
                "calibration": measure.calibration(own) if name in compared else {},
                "by_class": dict(zip(names, map(number, found[name].value), strict=False)),
            }
            for name, own in members.items()
        },
        "classes": [name for name, kept in zip(names, shared, strict=False) if kept],
        "num_records_without": len(scored.owners) - sum(len(own.owners) for own in members.values()),
        "worst": ranked[0] if len(ranked) > 1 else None,
        "gap": _gap([means[name] for name in ranked]) if len(ranked) > 1 else None,
    }


def _comparable(measure: Measure, members: dict[str, Scored]) -> tuple[list[str], Array]:
    """From the largest group down, so that one which shares no class with the larger ones is too small."""
    compared: list[str] = []
    shared = np.ones(max(1, len(measure.part_names())), dtype=np.bool_)
    sizes = {name: own.sizes()["num_units"] for name, own in members.items()}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        enough = shared & (measure.evidence(members[name]) >= FEWEST_CASES)
        if sizes[name] >= FEWEST_UNITS and enough.any():
            compared, shared = [*compared, name], enough
    return compared, shared


def _mean_over(parts: Estimate, chosen: Array) -> Estimate:
    """Undefined unless all the chosen are, since a mean over other classes could not be compared."""
    return parts[chosen & ~np.isnan(parts.value[chosen]).any()].macro()


def _gap(groups: list[Estimate]) -> dict[str, float | None]:
    """Largest less smallest. Chance alone makes that positive, so the interval covers all pairs at once."""
    gap = np.ptp([group.value for group in groups])
    error = np.quantile(np.ptp([group.resampled - group.value for group in groups], axis=0), CONFIDENCE)
    return with_interval(gap, max(0, gap - error), gap + error)


def _bands(numbers: Array, edges: Sequence[float]) -> dict[str, Array]:
    names = [
        f"under {edges[0]:g}",
        *(f"{low:g} to under {high:g}" for low, high in pairwise(edges)),
        f"{edges[-1]:g} and over",
    ]
    limits = pairwise([-math.inf, *edges, math.inf])
    return {
        name: (low <= numbers) & (numbers < high) for name, (low, high) in zip(names, limits, strict=True)
    }


def _number(cell: str) -> float:
    try:
        value = cells.number(cells.age(cell))
    except InputError:
        return math.nan
    return value if math.isfinite(value) else math.nan

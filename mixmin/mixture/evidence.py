"""How much a release knows, by the sizes and budgets that its runs have stated. All of it is public.

A model's logits are taken as a weighted mean of independent estimates, one for each run in its past. That
tells how to weigh several models, also where they have runs in common.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter

from mixmin.errors import explained
from mixmin.storage import read_json, write_json

EVIDENCE = "evidence.json"

# The variance of the noise over that of sampling, for μ² × units = 1, in a head of a few dozen directions.
_NOISE_OVER_SAMPLING = 500.0


@dataclass(frozen=True)
class Contribution:
    units: Annotated[float, Field(ge=1, le=1e10)]
    """Declared, or a noisy count."""
    mu: Annotated[float, Field(ge=1e-6, le=1e6)]
    weight: Annotated[float, Field(ge=-1e3, le=1e3)] = 1.0

    @property
    def precision(self) -> float:
        """In units without noise."""
        return 1 / (1 / self.units + _NOISE_OVER_SAMPLING / (self.units * self.mu) ** 2)


Evidence = dict[str, Contribution]
"""By run."""

UNSTATED = Contribution(1000, 0.27)
"""For a release that has no such file."""


def precision(evidence: Evidence) -> float:
    """Weights that add up to less than 1 stand for as much less."""
    variance = sum(one.weight**2 / one.precision for one in evidence.values())
    return sum(one.weight for one in evidence.values()) ** 3 / variance if variance > 0 else 0.0


def best_shares(models: Sequence[Evidence]) -> NDArray[np.float64]:
    """Those with the least variance. They add up to 1, and may take off a run that several models hold."""
    runs = {run: one.precision for evidence in models for run, one in evidence.items()}
    weights = np.array([[own[run].weight if run in own else 0 for run in runs] for own in models])
    covariance = weights / np.array([*runs.values()]) @ weights.T
    ridge = 1e-3 * np.diag(np.diag(covariance)) + 1e-18 * np.eye(len(models))
    shares = np.linalg.solve(covariance + ridge, np.ones(len(models)))
    return np.asarray(shares / shares.sum())


def joined(parts: Iterable[tuple[float, Evidence]]) -> Evidence:
    found: Evidence = {}
    for share, evidence in parts:
        for run, one in evidence.items():
            found[run] = replace(one, weight=share * one.weight + (found[run].weight if run in found else 0))
    return {run: one for run, one in found.items() if abs(one.weight) > 1e-6}


def with_run(earlier: Evidence, run: str, own: Contribution) -> Evidence:
    before, total = precision(earlier), sum(one.weight for one in earlier.values())
    share = own.precision / (own.precision + max(before, 0))
    return joined([((1 - share) / total if total > 0 else 0, earlier), (share, {run: own})])


def contribution(units: float, mu: float) -> Contribution:
    """Two digits of the units are all that a weight needs, and a declared number may be the exact one."""
    return Contribution(float(f"{max(units, 1):.2g}"), 1e6 if math.isinf(mu) else max(mu, 1e-6))


def read_evidence(folder: Path) -> Evidence | None:
    if not (folder / EVIDENCE).exists():
        return None
    with explained(f"{folder / EVIDENCE} is damaged"):
        return TypeAdapter(Evidence).validate_python(read_json(folder / EVIDENCE)["runs"])


def write_evidence(folder: Path, evidence: Evidence) -> None:
    write_json(folder / EVIDENCE, {"format": 1, "runs": {run: asdict(one) for run, one in evidence.items()}})

"""What a task gives the evaluation: the way in which its outputs are judged."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from mixmin.evaluation.bootstrap import Array, Estimate


@dataclass(frozen=True)
class Scored:
    """A model's outputs for some records, as `Task.apply` gives them."""

    outputs: Array
    labels: Array
    owners: Array
    """Each record's place among the units."""
    num_units: int


class Measure(Protocol):
    headline: str
    """The key of the one number that sums a model up."""

    def assess(
        self, scored: Scored, held_out: Scored | None, resamples: int
    ) -> tuple[dict[str, Any], Estimate]:
        """The entries of evaluation.json, and the headline's parts. Thresholds are chosen on `held_out`."""
        ...

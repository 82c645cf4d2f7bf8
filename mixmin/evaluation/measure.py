"""What a task gives the evaluation: the way in which its outputs are judged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from mixmin.evaluation.bootstrap import Array, Estimate
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.mechanism import GaussianMechanism


@dataclass(frozen=True)
class Scored:
    """A model's outputs for some records, as `Task.apply` gives them."""

    outputs: Array
    labels: Array
    owners: Array
    """Each record's place among the units."""
    num_units: int

    def select(self, chosen: Array) -> Scored:
        """Units keep their places, so that one resample serves every selection."""
        return replace(
            self, outputs=self.outputs[chosen], labels=self.labels[chosen], owners=self.owners[chosen]
        )

    def sizes(self) -> dict[str, int]:
        return {"num_units": len(np.unique(self.owners)), "num_records": len(self.owners)}


Entries = dict[str, Any]
HeldOut = Callable[[], Scored | None]
Publish = Callable[[Scored, GaussianMechanism, SecretKey], Entries]


class Measure(Protocol):
    """The headline is the one number that sums a model up: the mean of its parts, such as the classes."""

    @property
    def headline(self) -> str:
        """Its key among the metrics."""
        ...

    @property
    def higher_is_better(self) -> bool: ...

    def assess(self, scored: Scored, held_out: HeldOut, resamples: int) -> tuple[Entries, Estimate]:
        """The entries of evaluation.json, and the headline's parts. Thresholds are chosen on `held_out`."""
        ...

    def calibration(self, scored: Scored) -> dict[str, Entries]:
        """For each risk that is predicted."""
        ...

    def parts(self, scored: Scored) -> Callable[[Array], Array]:
        """From counts [units, resamples] to the headline's [parts, resamples]."""
        ...

    def part_names(self) -> tuple[str, ...]: ...

    def evidence(self, scored: Scored) -> Array:
        """For each part, the number of units that limits what can be said of it."""
        ...

    def probe(self, training: Callable[[], tuple[Array, Array]]) -> Callable[[Array], Array] | None:
        """From features to outputs, by a linear fit to the training features and labels, if that applies."""
        ...

    def publisher(self, public_outputs: Array, expected_units: float | None) -> Publish:
        """The mechanism that gives the entries of metrics.json, set up from public values alone."""
        ...

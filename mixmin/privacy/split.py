"""Which units each stage may read."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mixmin.privacy.keys import SecretKey, tag_units

Partition = Literal["weights", "finetune", "train", "validation", "test", "all"]


@dataclass(frozen=True)
class Interval:
    """The units whose keyed hash lies in [low, high).

    Guarantee: whether a unit is inside depends on the key and its own id alone. Adding or removing a unit
    therefore changes one interval's data and leaves every disjoint interval's as it was.
    """

    low: float
    high: float

    @property
    def share(self) -> float:
        return self.high - self.low

    def __contains__(self, position: float) -> bool:
        return self.low <= position < self.high

    def holds(self, unit_ids: Iterable[str], key: SecretKey) -> NDArray[np.bool_]:
        positions = key.uniform_per_unit(tag_units(unit_ids), "split")
        return (self.low <= positions) & (positions < self.high)


FIXED_TEST = Interval(1.0, 2.0)
"""Stands for a user's own test set. Within a run it shares no unit with any interval, for that is checked.

No hash keeps a unit in it from one run to the next, so the total over runs charges it to every unit.
"""


@dataclass(frozen=True)
class Split:
    """Shares of [0, 1), laid out as weights, finetune, validation, test.

    The test interval is last, so that it stays where it is when the other shares change.
    """

    weights: float
    validation: float
    test: float

    def __post_init__(self) -> None:
        shares = (self.weights, self.validation, self.test)
        if not (all(share >= 0 for share in shares) and sum(shares) < 1):
            raise ValueError(f"the shares {shares} must be at least 0 and leave some units for finetune")

    def __getitem__(self, partition: Partition) -> Interval:
        test_start = 1 - self.test
        train_end = test_start - self.validation
        return {
            "weights": Interval(0.0, self.weights),
            "finetune": Interval(self.weights, train_end),
            "train": Interval(0.0, train_end),
            "validation": Interval(train_end, test_start),
            "test": Interval(test_start, 1.0),
            "all": Interval(0.0, 1.0),
        }[partition]

"""Labels that are times to an event."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from mixmin.data.cells import folded
from mixmin.data.labels import UNKNOWN, LabelReader, Labels
from mixmin.data.numbers import number_in
from mixmin.data.tables.row import Column, Row
from mixmin.errors import InputError


@dataclass
class FollowUpReader(LabelReader):
    """Collects each row's duration, and whether it ended in the event. If either is unknown, both are 0."""

    horizons: tuple[float, ...] = ()
    """To hold against the follow-up."""
    _pairs: list[tuple[float, float]] = field(default_factory=list)

    @property
    def columns(self) -> list[Column]:
        return [self.spec.duration or "duration", self.spec.event or "event"]

    def add(self, row: Row) -> None:
        duration, event = row.read(self.columns[0], self._duration), row.read(self.columns[1], self._event)
        self._pairs.append((0, 0) if math.isnan(duration) or event == UNKNOWN else (duration, event))

    def names_seen(self) -> tuple[str, ...]:
        return self.classes

    def matrix(self, names: tuple[str, ...]) -> Labels:
        return np.array(self._pairs, dtype=np.float64)

    def doubts(self, declared: tuple[str, ...]) -> tuple[str, ...]:
        durations, events = self.matrix(declared).T
        if not self.horizons or (
            durations.max() >= self.horizons[-1] and events[durations <= self.horizons[-1]].any()
        ):
            return ()
        return (
            f"{self.spec.path}: no follow-up is as long as the last of private.horizons, or no event comes "
            f"before it; give them in the unit of {self.columns[0]!r}",
        )

    def _duration(self, cell: object) -> float:
        if (duration := number_in(cell, self.spec.decimal)) < 0:
            raise InputError(f"a follow-up cannot be {duration:g}")
        return duration

    def _event(self, cell: object) -> int:
        try:
            return self._read_flag(self._aliases.get(folded(cell), cell))
        except InputError as error:
            raise InputError(
                f"{error}; say what it means with `aliases`, as in {{Dead: 1, Alive: 0}}"
            ) from None

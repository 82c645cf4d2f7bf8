"""The keys of `evaluate`. None of them makes a finished stage stale."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from mixmin.config.data import Data
from mixmin.config.section import Edges, Fraction, Names, Section, Text


class Evaluation(Section):
    subgroups: Names = ()
    """Columns of the private data whose groups are compared: `[sex, age]`. Numbers are put in bands."""
    bands: dict[Text, Edges] = Field(default={})
    """Where a column's bands meet: `{age: [18, 65]}`. Left out, 40 and 70 for an age, or else thirds."""
    external: dict[Text, Data] = Field(default={})
    """Other test sets by name, such as another hospital's. Their columns default to the private data's."""
    resamples: Annotated[int, Field(ge=100, le=1_000_000)] = 10_000
    """Bootstrap resamples of the test units, for intervals and paired tests."""
    geometry: bool = True
    """Measure how the features moved, and fit a probe. It takes a pass over some of the training records."""
    release: bool = False
    """Have `evaluate` publish noisy metrics and thresholds, charged to the test units. The run's ε stays."""
    sensitivity: Fraction = 0.9
    """What the released `sensitive` threshold must reach, by the lower end of its interval."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.subgroups, *self.bands]))

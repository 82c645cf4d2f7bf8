"""The keys of `evaluate`. None of them makes a finished stage stale."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from mixmin.config.section import Section


class Evaluation(Section):
    resamples: Annotated[int, Field(ge=100, le=1_000_000)] = 10_000
    """Bootstrap resamples of the test units, for intervals and paired tests."""
    geometry: bool = True
    """Measure how the features moved, and fit a probe. It takes a pass over some of the training records."""

"""The checks that every interface makes before it charges."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mixmin.data.apart import require_public_apart

if TYPE_CHECKING:
    from mixmin.runs.run import Run


def check_before_stage(run: Run, *, is_charged: bool) -> None:
    """All ranks call this before a stage computes. `is_charged` says whether it will make a new charge."""
    require_public_apart(run.config)

"""The checks that every interface makes before it charges."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mixmin.data.apart import require_public_apart
from mixmin.errors import InputError
from mixmin.runs.scores import private_records_if_any

if TYPE_CHECKING:
    from mixmin.runs.run import Run


def check_before_stage(run: Run, *, is_charged: bool) -> None:
    """All ranks call this before a stage computes. `is_charged` says whether it will make a new charge."""
    require_public_apart(run.config)
    if (
        is_charged
        and run.config.privacy.epsilon
        and (records := private_records_if_any(run))
        and records.doubts
    ):
        raise InputError("\n".join(records.doubts))

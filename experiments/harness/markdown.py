"""Figures as Markdown."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from experiments.harness.paired import Interval

MISSING = "–"


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def plain(value: float | None, digits: int = 3) -> str:
    return MISSING if value is None else f"{value:.{digits}f}"


def signed(value: float | None, digits: int = 3) -> str:
    return MISSING if value is None else f"{round(value, digits) + 0:+.{digits}f}".replace("-", "−")


def interval(found: Interval, digits: int = 3) -> str:
    value, low, high = (signed(found[part], digits) for part in ("value", "low", "high"))
    return value if found["low"] is None else f"{value} [{low}, {high}]"

"""Where things go on a plot. Places are percentages, so a plot fits any width and its text keeps its size."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_MOST_TICKS, _MOST_SOURCES = 5, 20


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: tuple[float, ...]
    logarithmic: bool = False

    def at(self, value: float) -> float:
        low, high, own = (math.log(x) if self.logarithmic else x for x in (self.low, self.high, value))
        return round(100 * min(1, max(0, (own - low) / (high - low))), 2)

    def down(self, value: float) -> float:
        return round(100 - self.at(value), 2)

    def label(self, tick: float, percent: bool = False) -> str:
        return f"{100 * tick:g}%" if percent else f"{tick:,g}".replace("-", "−")


def axis(values: Iterable[float | None], most_ticks: int = _MOST_TICKS) -> Axis:
    """From one round number to another, around the values."""
    known = [value for value in values if value is not None] or [0, 1]
    low, high = min(known), max(known)
    if high - low < 1e-9:
        low, high = (low - 0.1, high) if low > 0.1 else (low, high + 0.1)
    power = 10.0 ** math.floor(math.log10((high - low) / most_ticks))
    for step in (power * factor for factor in (1, 2, 2.5, 5, 10, 20, 50)):
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        if last - first <= most_ticks:
            break
    ticks = tuple(round(index * step, 12) for index in range(first, last + 1))
    return Axis(ticks[0], ticks[-1], ticks)


def axis_of(estimates: Iterable[Mapping[str, Any]], including: float | None = None) -> Axis:
    return axis([including, *(found[key] for found in estimates for key in ("value", "low", "high"))])


def epsilon_axis(epsilons: Iterable[float]) -> Axis:
    """With a tick at each ε that is not on top of the last."""
    distinct = sorted(set(epsilons))
    bare, ticks = Axis(distinct[0] / 1.3, distinct[-1] * 1.3, (), True), distinct[:1]
    for epsilon in distinct:
        if bare.at(epsilon) - bare.at(ticks[-1]) > 10:
            ticks.append(epsilon)
    return Axis(bare.low, bare.high, tuple(ticks), True)


def path(points: Iterable[Sequence[float]], x: Axis, y: Axis) -> str:
    return " ".join(f"{x.at(across):g},{y.down(up):g}" for across, up in points)


def largest(rows: Iterable[Mapping[str, float]]) -> list[str]:
    """The sources that get the most weight in any row, in the order in which they are listed."""
    peaks: dict[str, float] = {}
    for row in rows:
        peaks |= {name: max(weight, peaks.get(name, 0)) for name, weight in row.items()}
    kept = set(sorted(peaks, key=lambda name: -peaks[name])[:_MOST_SOURCES])
    return [name for name in peaks if name in kept]


def pairs(across: Sequence[float], up: Sequence[float]) -> list[tuple[float, float]]:
    return list(zip(across, up, strict=False))


def above(points: Sequence[Sequence[float]], column: int, floor: float) -> list[tuple[float, float]]:
    """One of the points' curves, until it leaves the plot."""
    end = next((at + 1 for at, point in enumerate(points) if point[column] < floor), len(points))
    return [(point[0], point[column]) for point in points[:end]]


def all_values(curves: Sequence[Mapping[str, Any]], output: int) -> list[float]:
    return [value for own in curves for when in ("before", "after") for value in own[when][output]]

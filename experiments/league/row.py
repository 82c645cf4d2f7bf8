"""What a row of the league is. To add some, write a module with `ROWS`, and name it in `command.MODULES`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from mixmin.errors import InputError
from mixmin.runs.run import Run

EPSILON, DELTA = 1.0, 1e-5

COLUMNS = {
    "public": "Public data alone",
    "opacus": "Tuned Opacus",
    "uniform_opacus": "Uniform pretraining, tuned Opacus",
    "dp_ebm": "DP-EBM",
    "parallel": "mixmin, parallel",
    "mixmin": "mixmin",
    "not_private": "No privacy",
}
PARALLEL = {"privacy.composition": "parallel"}
"""The published design, where there are weights to learn."""
RIVALS = ("public", "opacus", "uniform_opacus", "dp_ebm")

Arms = Mapping[str, Callable[[], float]]
"""How to get each score at one seed. Those of one seed share their test units, which pairs them.

A row leaves out the columns that do not apply to it. An arm under any other name is reported apart.
"""


class Trial(Protocol):
    def opened(self, changes: Mapping[str, Any]) -> AbstractContextManager[Run]:
        """mixmin's arm with these keys changed, before any stage."""

    def judged(self, run: Run, model: Any) -> tuple[float, float]:
        """The row's score on its test records, and the mean squared error of the predictions."""


@dataclass(frozen=True)
class Folders:
    data: Path | None
    fashion: Path
    work: Path
    """For caches and runs. Nothing in it has a guarantee."""
    cifar: Path | None = None

    def file(self, name: str) -> Path:
        """One of the files under `--data`."""
        if self.data is None or not (self.data / name).exists():
            raise InputError(f"--data must name a folder with {name}; see experiments/README.md")
        return self.data / name

    def cifar_files(self, part: str) -> list[Path]:
        if self.cifar is None or not (files := sorted(self.cifar.glob(f"{part}/*/*.png"))):
            raise InputError(f"--cifar must name a folder with {part}/CLASS/*.png; see experiments/README.md")
        return files


@dataclass(frozen=True)
class Row:
    name: str
    """For `--rows`, and the name of its results file."""
    title: str
    metric: str
    arms: Callable[[Folders, int], Arms]
    lower_is_better: bool = False
    seeds: int = 5
    trial: Callable[[Folders, int], Trial] | None = None
    """For the ablation."""

"""A grid of dotted keys, and the candidates that it makes of a config."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from mixmin.config import Config, load_config
from mixmin.config.document import as_typed, parse_yaml, read_document
from mixmin.errors import InputError
from mixmin.privacy.plan import FINETUNE, LEARN_WEIGHTS
from mixmin.progress import log
from mixmin.runs.fingerprint import Fingerprint, flattened, settings
from mixmin.runs.run import open_run
from mixmin.storage import digest

Grid = dict[str, list[Any]]

MAX_CANDIDATES = 1000
_ONLY_IF_LEARNED = ("split.weights", "privacy.composition", "proxies.", "mixture.rule", "mixture.input_shift")


@dataclass(frozen=True)
class Candidate:
    settings: dict[str, Any]
    """Its value for each key of the grid."""
    config: Config

    @property
    def learns_weights(self) -> bool:
        return self.config.mixture.method == "learned"

    @property
    def weights_key(self) -> str:
        """Equal for candidates that can share their learned weights."""
        return digest(settings(self.config, LEARN_WEIGHTS), self.public_files)

    @property
    def fingerprint(self) -> Fingerprint:
        """The settings that its model depends on."""
        stages = (settings(self.config, stage) for stage in (LEARN_WEIGHTS, "pretrain", FINETUNE))
        return {key: value for stage in stages for key, value in stage.items()}

    @property
    def cells(self) -> list[str]:
        """Its settings, as they would be typed."""
        return list(map(as_typed, self.settings.values()))

    @property
    def public_files(self) -> list[str]:
        """These stand for the public data until it has been read."""
        return [f"{spec.path} {spec.image_root}" for spec in self.config.public.values()]


def read_grid(arguments: Sequence[str]) -> Grid:
    """Each argument is `KEY=VALUE,VALUE`, or a YAML file that gives each key a list."""
    grid: Grid = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if equals and not Path(argument).is_file():
            listed = text if text.lstrip().startswith("[") else f"[{text}]"
            entries = [(key.strip(), parse_yaml(listed, f"--grid {key}"))]
        elif Path(argument).is_file():
            entries = list(flattened(read_document(Path(argument))))
        else:
            raise InputError(f"--grid: {argument!r} is neither a file nor KEY=VALUE,VALUE")
        for key, values in entries:
            if key in grid:
                raise InputError(f"--grid: {key} is given twice")
            if not isinstance(values, list) or not values:
                raise InputError(f"--grid: {key} needs a list of the values to try")
            grid[key] = values
    return grid


def candidates_of(path: Path, overrides: Mapping[str, Any], grid: Grid) -> list[Candidate]:
    """One for each combination of values. Of those that would train the same model, the first is kept."""
    if both := [key for key in grid if key in overrides]:
        raise InputError(f"{both[0]} is both in the grid and given by a flag")
    if (count := math.prod(map(len, grid.values()))) > MAX_CANDIDATES:
        raise InputError(f"the grid has {count:,} combinations, and a sweep takes at most {MAX_CANDIDATES:,}")
    combinations = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    everyone = [Candidate(own, load_config(path, {**overrides, **own})) for own in combinations]
    require_the_same(everyone, ("task", "output", "private"), "a sweep is about one task on one data set")
    distinct: dict[str, Candidate] = {}
    for candidate in map(_resolved, everyone):
        unused = () if candidate.learns_weights else _ONLY_IF_LEARNED
        used = {key: value for key, value in candidate.fingerprint.items() if not key.startswith(unused)}
        distinct.setdefault(digest(used, candidate.public_files), candidate)
    candidates = list(distinct.values())
    if len(candidates) < 2:
        raise InputError("the grid must have at least two combinations that train different models")
    if len(candidates) < count:
        log.info("Of the grid's %d combinations, %d train different models.", count, len(candidates))
    return candidates


def _resolved(candidate: Candidate) -> Candidate:
    with open_run(candidate.config, rerun=True) as run:
        return replace(candidate, config=run.config)


def require_the_same(candidates: Sequence[Candidate], keys: Sequence[str], because: str) -> None:
    """It compares the configs, since a grid can also reach a key by replacing its whole section."""
    for key in keys:
        first, *others = (attrgetter(key)(candidate.config) for candidate in candidates)
        if any(other != first for other in others):
            raise InputError(f"the grid cannot change {key}: {because}")

"""Many seeded runs through mixmin's own stages. What each run gave is kept, so that a study resumes."""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import mixmin
from mixmin.config.schema import Config
from mixmin.learn_weights import learn_weights
from mixmin.pretrain import pretrain
from mixmin.runs.backbone import pretraining_fingerprint
from mixmin.runs.folder import BACKBONE, MODEL, STATEMENT, WEIGHTS
from mixmin.runs.run import Run, open_run
from mixmin.runs.weights import release_weights, uncapped_table
from mixmin.runs.weights_file import Table
from mixmin.storage import cached, digest, read_json, remove, write_json

Figures = dict[str, Any]
Changes = Mapping[str, Any]
"""Dotted config keys and their values."""


def add_bench_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--work", type=Path, default=Path("runs", "studies"), help="the folder for caches and finished runs"
    )
    parser.add_argument("--seeds", type=_count, help="how many seeds, in place of the reported number")


def varied(config: Config, *changes: Changes) -> Config:
    settings = config.model_dump(exclude_unset=True)
    for dotted, value in (item for change in changes for item in change.items()):
        *sections, last = dotted.split(".")
        section = settings
        for name in sections:
            section = section.setdefault(name, {})
        section[last] = deepcopy(value)
    return Config.model_validate(settings)


def seeded(seed: int) -> Changes:
    """Runs with one seed share their split, and so their test units, which pairs them."""
    return {"seed": seed, "privacy.insecure_seed": seed}


def fixed_at(weights: Table) -> Changes:
    return {"mixture.method": "fixed", "mixture.prior": weights}


def model_of(run: Run, stage: str = MODEL) -> Any:
    return run.task.load(run.folder.release / stage)


class Bench:
    """Its runs fix their noise, so nothing in its folder has a guarantee, and each run has its own ledger."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def run(self, config: Config, measure: Callable[[Run], Figures]) -> Figures:
        """All stages, and what `measure` makes of the result."""

        def train_and_measure(run: Run) -> Figures:
            started = time.process_time()
            if run.config.mixture.method != "learned":
                self.pretrain(run)
            mixmin.run(run.config)
            seconds = round(time.process_time() - started, 2)
            spent = read_json(run.folder.release / STATEMENT)["mechanisms"]
            return measure(run) | {"seconds": seconds, "mechanisms": spent, "weights": uncapped_table(run)}

        return self.once(config, f"run {measure.__name__}", train_and_measure)

    def weights(self, config: Config) -> Table:
        """The first stage alone."""
        return self.once(config, "weights", lambda run: dict(learn_weights(run.config)))

    def pretrain(self, run: Run) -> Path:
        """The second stage, for a mixture that is not learned. Other runs reuse the returned backbone."""

        def train(folder: Path) -> None:
            pretrain(run.config).rename(folder / BACKBONE)

        name = digest(type(run.task).__name__, mixmin.__version__, pretraining_fingerprint(run))
        folder = cached(self.folder / "backbones" / name, train)
        run.folder.publish(BACKBONE, folder / BACKBONE)
        if not (run.folder.release / WEIGHTS).exists():
            release_weights(run)
        return folder / BACKBONE

    def once(self, config: Config, purpose: str, compute: Callable[[Run], Figures]) -> Figures:
        """What `compute` gives for this config and this data. A run that was cut off goes on where it was."""
        with self.open(config) as run:
            data = run.task.public.digest, run.private_data.records.digest()
            name = digest(purpose, run.config.output.name, mixmin.__version__, data)
            file = self.folder / "finished" / f"{name}.json"
            if not file.exists():
                write_json(file, {"format": 1, "figures": compute(run)})
        figures: Figures = read_json(file)["figures"]
        return figures

    @contextmanager
    def open(self, config: Config) -> Iterator[Run]:
        """A run in a folder of its own, which is removed unless the block fails."""
        assert config.privacy.insecure_seed is not None
        settings = config.model_dump(exclude={"output": True, "compute": True, "privacy": {"ledger"}})
        folder = self.folder / "running" / digest(json.dumps(settings, default=str))
        config = varied(config, {"output": folder, "privacy.ledger": folder / "ledger.sqlite"})
        with open_run(config) as run:
            if not (link := run.folder.private / "cache").is_symlink():
                (self.folder / "cache").mkdir(exist_ok=True)
                link.symlink_to(self.folder / "cache")
            yield run
        remove(folder)


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)

"""The folder of a run: what may be published, and what may not."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout
from platformdirs import user_cache_path, user_state_path

from mixmin.config.schema import Config
from mixmin.data.apart import file_in_common
from mixmin.errors import InputError, PrivacyRefusal
from mixmin.migration import migrate_ledger
from mixmin.storage import copy, move, replacing

if TYPE_CHECKING:
    from mixmin.privacy.ledger import Charge, Ledger

WEIGHTS, BACKBONE, MODEL, STATEMENT = "weights.json", "backbone", "model", "privacy.json"
CARD, SUMMARY = "README.md", "privacy.html"
PRETRAINING = "pretraining.json"
SELECTION = "selection.json"
METRICS = "metrics.json"
PREVIOUS = "previous"


@dataclass(frozen=True)
class RunFolder:
    root: Path
    release: Path
    """`not-private/` in place of `release/`, where the run has no guarantee."""

    @classmethod
    def of(cls, config: Config) -> RunFolder:
        return cls(
            config.output, config.output / ("not-private" if config.not_private_because else "release")
        )

    @property
    def private(self) -> Path:
        return self.root / "private"

    @property
    def state(self) -> Path:
        return self.private / "run.json"

    @property
    def previous(self) -> Path:
        """An update's copy of the last release's model. With it, the run reads new units alone."""
        return self.private / PREVIOUS

    @property
    def config(self) -> Path:
        return self.private / "config" / f"{self.release.name}.json"

    @property
    def checkpoints(self) -> Path:
        return self.private / "checkpoints" / self.release.name

    def output_of(self, charge: Charge) -> Path:
        return self.private / "outputs" / _label(charge)

    def checkpoints_of(self, charge: Charge) -> Path:
        return self.checkpoints / charge.stage / _label(charge)

    def kept_backbone(self, its_digest: str) -> Path:
        return self.private / "outputs" / f"{BACKBONE}-{its_digest}"

    def backbones(self) -> list[Path]:
        """Copies outside the release: those that were finetuned on, then the others, newest first."""
        kept = sorted(self.private.glob(f"outputs/{BACKBONE}-*"), key=lambda path: -path.stat().st_mtime_ns)
        withdrawn = sorted(self.private.glob(f"superseded/*/{BACKBONE}"), reverse=True)
        return [*kept, *withdrawn, *self.checkpoints.glob(f"*/{BACKBONE}")]

    def require_no_winner(self) -> None:
        """A stage would restate a sweep's release as a single run, which does not cover the choice."""
        if (self.release / SELECTION).exists():
            raise PrivacyRefusal(
                f"{self.release} is the winner of a sweep, and its statement covers all the candidates, so "
                "only `mixmin sweep` may change it; give this run another output"
            )

    def publish(self, name: str, source: Path) -> None:
        """Copy a file or a folder into the release, where it appears whole or not at all."""
        with self.writing(name) as partial:
            copy(source, partial)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        with replacing(self.release / name, scratch=self.private) as partial:
            yield partial
            if partial.is_dir():
                self.withdraw(name)

    def withdraw(self, name: str) -> None:
        """Move something out of the release. It may have been paid for, so it is never deleted."""
        if (self.release / name).exists():
            shelf = self.private / "superseded" / datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%f")
            shelf.mkdir(parents=True)
            move(self.release / name, shelf / name)

    def lock(self) -> FileLock:
        """Make the folder and take it for this job. The system frees it however the job ends."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            self.private.mkdir(mode=0o700, exist_ok=True)
            self.private.chmod(0o700)
            lock = FileLock(self.private / "lock", timeout=0)
            lock.acquire()
        except Timeout:
            raise InputError(
                f"another job is using {self.root}; wait for it, or give this one another output"
            ) from None
        except OSError as error:
            raise InputError(f"output: cannot use {self.root} ({error.strerror})") from error
        return lock


def _label(charge: Charge) -> str:
    return f"{charge.id}-{charge.stage}-{charge.token}"


def ledger_path(config: Config | None) -> Path:
    named = (config and config.privacy.ledger) or os.environ.get("MIXMIN_LEDGER")
    return Path(named).expanduser().absolute() if named else user_state_path("mixmin") / "ledger.sqlite"


def open_ledger(path: Path) -> Ledger:
    from mixmin.privacy.ledger import Ledger

    migrate_ledger(path)
    return Ledger(path)


def public_cache(config: Config) -> Path:
    """Shared between runs, unless a public set takes in private files, which must not end up there."""
    if file_in_common(config.private, *config.public.values()):
        return RunFolder.of(config).private / "cache"
    named = config.compute.cache or os.environ.get("MIXMIN_CACHE")
    return Path(named).expanduser().absolute() if named else user_cache_path("mixmin")

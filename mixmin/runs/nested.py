"""One of the runs of a sweep or a comparison."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from mixmin.runs.backbone import pretraining_fingerprint
from mixmin.runs.planning import with_derived_epsilon
from mixmin.runs.run import Run
from mixmin.storage import digest
from mixmin.tasks import Task


@dataclass
class NestedRun(Run):
    """All of them share one cache of the private records."""

    has_stated_total: bool = True
    cache: Path = field(kw_only=True)

    @cached_property
    def task(self) -> Task:
        return self.new_task(self.cache)

    def resolve(self, *, rerun: bool = False, defaults: Mapping[str, Any] = {}) -> None:
        """Its config was resolved in the folder that holds it."""
        self.config = with_derived_epsilon(self.config)

    def copy_if_missing(self, source: Path) -> None:
        """Take a sibling's result into this run's release."""

        def copy() -> None:
            if source.exists() and not (self.folder.release / source.name).exists():
                self.folder.publish(source.name, source)

        self.ranks.from_leader(copy)

    def share_backbone(self, known: dict[str, Path]) -> None:
        """`known` holds the siblings' backbones, by all that they were pretrained from."""
        self.copy_if_missing(known.setdefault(digest(pretraining_fingerprint(self)), self.backbone))

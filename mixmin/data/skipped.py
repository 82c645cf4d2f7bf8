"""Records that cannot be read: an error, unless the user chose to go on without them."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from mixmin.config.data import Data
from mixmin.errors import InputError

log = logging.getLogger("mixmin")

_MAX_NAMED = 20


@dataclass
class Skipped:
    spec: Data
    count: int = 0

    def add(self, complaint: str) -> None:
        if not self.spec.skip_unreadable:
            raise InputError(
                f"{complaint}; mend it, or set `skip_unreadable: true` to leave such records out"
            )
        self.count += 1
        if self.count <= _MAX_NAMED:
            log.warning("skipped %s", complaint)

    def report(self) -> None:
        if self.count > _MAX_NAMED:
            log.warning("%s: skipped %d unreadable records in all", self.spec.path, self.count)

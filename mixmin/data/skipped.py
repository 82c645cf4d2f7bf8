"""Records that cannot be read: an error, unless the user chose to go on without them."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from mixmin.config.data import Data
from mixmin.errors import InputError

log = logging.getLogger("mixmin")

_MAX_NAMED = 20


class Unreadable(InputError):
    """A fault of one record, which `skip_unreadable` may skip, unlike a faulty table or a missing package."""


@contextmanager
def unreadable(what: str) -> Iterator[None]:
    """On damaged bytes, decoders raise errors of every kind. A missing package is no fault of the record."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except ImportError as error:
        raise InputError(str(error)) from error
    except Exception as error:
        raise Unreadable(f"{what} cannot be read ({' '.join(str(error).split())})") from error


@dataclass
class Skipped:
    spec: Data
    _seen: set[int] = field(default_factory=set)
    """Images are read twice, and each complaint is logged once."""

    @staticmethod
    def refusal(complaint: str) -> InputError:
        return InputError(f"{complaint}; mend it, or set `skip_unreadable: true` to leave such records out")

    def add(self, complaint: str) -> None:
        if not self.spec.skip_unreadable:
            raise self.refusal(complaint)
        if hash(complaint) not in self._seen and len(self._seen) < _MAX_NAMED:
            log.warning("skipped %s", complaint)
        self._seen.add(hash(complaint))

    def report(self) -> None:
        if len(self._seen) > _MAX_NAMED:
            log.warning("%s: skipped %d unreadable records in all", self.spec.path, len(self._seen))

"""Do units still have the ids that the weights were learned under?

Partitions are disjoint only while they do: `007` in one file and `7` in the next is one patient in both.
"""

from __future__ import annotations

from pathlib import Path

from mixmin.data.records import Strings
from mixmin.errors import InputError
from mixmin.storage import digest, read_json, write_json

_FILE = "units.json"


def note_units(folder: Path, *, read: Strings, known: Strings) -> None:
    """`folder` is under private/."""
    write_json(folder / _FILE, {"format": 1, "read": sorted(_hashed(read)), "known": sorted(_hashed(known))})


def require_same_ids(scored: Strings, private: Strings) -> None:
    own, known = set(scored), set(private)
    if own - known and known - own:
        raise InputError(
            f"--scores: {min(own - known)!r} is not in the private data, and {min(known - own)!r} has no "
            "scores. Both files must spell ids alike, or one unit may land in two partitions; mend or "
            "drop those rows"
        )


def may_be_renamed(folder: Path, now: Strings) -> bool | None:
    """Whether a unit that was read is gone while a new one has come, or None if nothing was noted."""
    if not (folder / _FILE).exists():
        return None
    noted, present = read_json(folder / _FILE), _hashed(now)
    return bool(set(noted["read"]) - present and present - set(noted["known"]))


def _hashed(ids: Strings) -> set[str]:
    return {digest(unit)[:16] for unit in set(ids)}

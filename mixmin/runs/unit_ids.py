"""Do units still have the ids that the weights were learned under?

Partitions are disjoint only while they do: `007` in one file and `7` in the next is one patient in both.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from mixmin.data.records import Records
from mixmin.errors import InputError, PrivacyRefusal
from mixmin.storage import digest, read_json, write_json

_FILE = "units.json"


def note_units(folder: Path, *, read: Iterable[str], known: Iterable[str], data: Records[Any] | None) -> None:
    """Hashes of the ids that were `read` and of all that were `known`, and for each record in `data` of a
    unit that was read, of all the ids that held it. `folder` is under private/."""
    read, hashed = set(read), cache(_hash)
    noted: dict[str, object] = {
        "format": 1,
        "read": sorted(map(hashed, read)),
        "known": sorted(map(hashed, set(known))),
    }
    if data is not None:
        pairs = set(zip(data.contents, data.split_ids, strict=True))
        contents = {content for content, unit in pairs if unit in read}
        noted["records"] = sorted(map(hashed, contents))
        noted["holders"] = sorted(_hashes(pair for pair in pairs if pair[0] in contents))
    write_json(folder / _FILE, noted)


def require_stable_ids(folder: Path, now: Records[Any], *, has_changed: bool) -> None:
    """Refuse data in which a unit that the weights read may have come to lie in another partition."""
    noted = read_json(folder / _FILE) if (folder / _FILE).exists() else {}
    present, records, holders = (
        _hashes(now.split_ids),
        set(noted.get("records", ())),
        set(noted.get("holders", ())),
    )
    if not noted or (has_changed and "records" not in noted):
        cause = f"{folder / _FILE} does not say which records the weights were learned from"
    elif set(noted["read"]) - present and present - set(noted["known"]):
        cause = "the private data lacks units that the weights were learned from, and has new ones"
    elif any(
        _hash(pair[0]) in records and _hash(pair) not in holders
        for pair in zip(now.contents, now.split_ids, strict=True)
    ):
        cause = "a record that the weights were learned from is now under an id that did not hold it"
    else:
        return
    raise PrivacyRefusal(
        f"{cause}. Units under other ids (renumbered, 007 and 7, or without private.unit, an input that was "
        "saved again) would be in both partitions. Put the data back, or run learn_weights again with --rerun"
    )


def were_read(folder: Path, ids: Iterable[str]) -> bool:
    """Whether any of these units was."""
    return not _hashes(ids).isdisjoint(read_json(folder / _FILE)["read"])


def require_same_ids(scored: Iterable[str], private: Iterable[str]) -> None:
    in_scores, in_data = set(scored), set(private)
    if in_scores - in_data and in_data - in_scores:
        raise InputError(
            f"--scores: {min(in_scores - in_data)!r} is not in the private data, and "
            f"{min(in_data - in_scores)!r} has no scores. Both files must spell ids alike, or one unit may "
            "land in two partitions; mend or drop those rows"
        )


def _hash(value: object) -> str:
    return digest(value)[:16]


def _hashes(values: Iterable[object]) -> set[str]:
    return set(map(_hash, set(values)))

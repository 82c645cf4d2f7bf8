"""Which units have been read, by keyed hashes of their ids. Each is stored once, under the first to read
it."""

from __future__ import annotations

import sqlite3

import numpy as np
from numpy.typing import NDArray

from mixmin.privacy.keys import SecretKey, UnitTags
from mixmin.privacy.ledger.entries import register

_HASHES_A_ROW = 2**23


def were_read(
    database: sqlite3.Connection, name: str, tags: UnitTags, *, released: bool, except_by: str | None
) -> NDArray[np.bool_]:
    """Guarantee: a unit's answer follows from its own id, but for a chance of 2⁻⁶⁴ for each other unit."""
    hashes, found = _hashes(database, name, tags), np.zeros(len(tags), dtype=np.bool_)
    rows = "SELECT hashes FROM units WHERE data_set = ? AND released = ? AND cohort IS NOT ?"
    for (stored,) in database.execute(rows, (name, released, except_by)):
        known = np.frombuffer(stored, "<u8")
        found |= known[np.searchsorted(known, hashes).clip(max=len(known) - 1)] == hashes
    return found


def note_read(
    database: sqlite3.Connection, name: str, tags: UnitTags, *, released: bool, cohort: str
) -> None:
    new = np.unique(
        _hashes(database, name, tags[~were_read(database, name, tags, released=released, except_by=None)])
    )
    rows = (
        (name, released, cohort, new[at : at + _HASHES_A_ROW].tobytes())
        for at in range(0, len(new), _HASHES_A_ROW)
    )
    database.executemany("INSERT INTO units VALUES (?, ?, ?, ?)", rows)


def _hashes(database: sqlite3.Connection, name: str, tags: UnitTags) -> NDArray[np.uint64]:
    return SecretKey(register(database, name)["split_key"]).word_per_unit(tags, "read")

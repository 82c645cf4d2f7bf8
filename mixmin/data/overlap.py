"""Private records that are also in a public set. Pretraining would learn them without any protection.

Each kind of record says here when two are the same, and how much one says. `chance` weighs that.
"""

from __future__ import annotations

import hashlib
import math
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixmin.data.chance import COMMON, UNIQUE, Keyed, Rarity, copied
from mixmin.data.disk_array import DiskArray, Indices
from mixmin.data.documents import Document
from mixmin.data.records import Records, Strings, string_array
from mixmin.data.tables.inputs import ABSENT

_BYTES_AT_ONCE = 2**24
_NAMED = 3
_NOT_LETTERS = re.compile(r"[\W_]+")
# From where a text is unusual, and from where it is unique. Anyone may write "Thanks, see you tomorrow".
_LETTERS, _TOKENS = (50, 200), (14, 50)
# The same for a table's row: the odds against any two rows of the two sets agreeing on one so unlikely.
_ODDS = (1e4, 1e10)
_ODDS_OF_COMMON_ROWS = (1e-4, 1e-3, 1e-2, 1e-1, 1, 1e1, 1e2)
_FEWEST_MARKED_PIXELS = 16
_CELLS_SAMPLED = 2_000_000

Described = list[tuple[Hashable, int]]
"""For each record, what it is compared by, and its rarity."""


@dataclass(frozen=True)
class Overlap:
    """What one public set shares with the private data. It is for the operator, and never for `release/`."""

    public: str
    records: tuple[int, ...]
    """Indices among the private records."""
    units: tuple[str, ...]
    """Their distinct units, or none where the config names no `unit`."""

    def __str__(self) -> str:
        kind = "those of the units" if self.units else "the records"
        listed = ", ".join(map(repr, self.units[:_NAMED] or [at + 1 for at in self.records[:_NAMED]]))
        return (
            f"private records also appear in public.{self.public} ({len(self.records):,}, among them {kind} "
            f"{listed}), and pretraining does not protect them"
        )


def record_overlaps(private: Records[Any], public: Mapping[str, Records[Any]]) -> list[Overlap]:
    """Images match if their pixels do, once they are read to one shape. A blank one says nothing."""

    def describe(records: Records[Any]) -> Described:
        if not isinstance(records.store, DiskArray):
            return [(content, UNIQUE) for content in records.contents]
        return [(_hash(pixels.tobytes()), _rarity_of_image(pixels)) for pixels in _arrays(records)]

    return _of_records(private, public, describe)


def token_overlaps(
    private: Records[DiskArray], public: Mapping[str, Records[DiskArray]], pad: int
) -> list[Overlap]:
    """Texts match if the tokens that the model reads do."""

    def describe(records: Records[DiskArray]) -> Described:
        return [(_hash(row.tobytes()), _tier((row != pad).sum(), _TOKENS)) for row in _arrays(records)]

    return _of_records(private, public, describe)


def document_overlaps(private: Iterable[Document], public: Mapping[str, Iterable[Document]]) -> list[Overlap]:
    """Documents match if their letters and digits do, whatever the case, spacing and punctuation.

    Each iterable is read once, so pass only as much of a public set as pretraining will take.
    """

    def describe(documents: Iterable[Document]) -> tuple[Described, Strings | None]:
        described: Described = []
        units = []
        for document in documents:
            letters = _NOT_LETTERS.sub("", unicodedata.normalize("NFKC", document.text).casefold())
            described.append((_hash(letters.encode()), _tier(len(letters), _LETTERS)))
            units.append(document.unit or "")
        return described, string_array(units) if any(units) else None

    ours = describe(private)
    return [found for name, own in public.items() for found in _of_described(name, *ours, *describe(own))]


def row_overlaps(private: Records[DiskArray], public: Mapping[str, Records[DiskArray]]) -> list[Overlap]:
    """A table's rows match if their cells do, in the columns that the public set has."""
    found = []
    for name, records in public.items():
        ours, theirs = private.store[private.rows], records.store[records.rows]
        rows = np.concatenate([ours, theirs])[:, (theirs != ABSENT).any(axis=0)]
        if not (rows.size and len(ours)):
            continue
        # As bits, under which an empty cell equals another, and with one zero.
        cells = np.ascontiguousarray(np.where(np.isnan(rows), np.nan, rows + 0), np.float32).view(np.int32)
        _, first, keys = np.unique(
            cells.view(f"V{cells[0].nbytes}").ravel(), return_index=True, return_inverse=True
        )
        rarity = partial(_rarity_of_rows, cells[first], len(ours) * len(theirs))
        sides = Keyed(keys[: len(ours)], private.ids), Keyed(keys[len(ours) :], records.ids)
        found += _overlap(name, *sides, rarity)
    return found


def _of_records(
    private: Records[Any], public: Mapping[str, Records[Any]], describe: Callable[[Records[Any]], Described]
) -> list[Overlap]:
    ours = describe(private), private.ids
    return [one for name, own in public.items() for one in _of_described(name, *ours, describe(own), own.ids)]


def _of_described(
    name: str, ours: Described, our_ids: Strings | None, theirs: Described, their_ids: Strings | None
) -> list[Overlap]:
    numbers: dict[tuple[Hashable, int], int] = {}
    keys = np.array([numbers.setdefault(one, len(numbers)) for one in (*ours, *theirs)], dtype=np.int64)
    rarities = np.array([rarity for _, rarity in numbers], dtype=np.int64)
    sides = Keyed(keys[: len(ours)], our_ids), Keyed(keys[len(ours) :], their_ids)
    return _overlap(name, *sides, rarities.__getitem__)


def _overlap(name: str, private: Keyed, public: Keyed, rarity: Rarity) -> list[Overlap]:
    shared = np.flatnonzero(copied(private, public, rarity))
    units = () if private.ids is None else private.ids[shared]
    return [Overlap(name, tuple(shared.tolist()), tuple(dict.fromkeys(units)))] if len(shared) else []


def _rarity_of_rows(distinct: NDArray[np.int32], num_pairs: int, asked: Indices) -> Indices:
    """By a row's likelihood under the other rows. Each cell is taken given the earlier column that is most
    like its own, or a code and its name, or tests that are ordered together, would count twice."""
    others = np.setdiff1d(np.arange(len(distinct)), asked)
    step = 1 + len(others) * distinct.shape[1] // _CELLS_SAMPLED
    columns = distinct[np.concatenate([asked, others[::step]])].T
    codes = np.stack([np.unique(column, return_inverse=True)[1] for column in columns])
    counts, size = np.stack([np.bincount(column)[column] for column in codes]), codes.shape[1]
    with np.errstate(all="ignore"):
        likeness = np.nan_to_num(np.abs(np.atleast_2d(np.corrcoef(np.log(counts)))))
    surprise = np.zeros(size)
    for at, column in enumerate(codes):
        chance = counts[at] / size
        if at:
            parent = likeness[at, :at].argmax()
            pairs = np.unique(codes[parent] * size + column, return_inverse=True)[1]
            chance = np.maximum(chance, (np.bincount(pairs)[pairs] - 1 + chance) / counts[parent])
        surprise -= np.log(chance)
    limits = [math.log(num_pairs * odds) for odds in (*_ODDS_OF_COMMON_ROWS, *_ODDS)]
    return np.digitize(surprise[: len(asked)], limits) - len(_ODDS_OF_COMMON_ROWS)


def _rarity_of_image(pixels: NDArray[Any]) -> int:
    marked = min(np.count_nonzero(pixels != end) for end in (pixels.min(), pixels.max(), pixels.flat[0]))
    return UNIQUE if marked >= _FEWEST_MARKED_PIXELS else COMMON


def _tier(amount: int, limits: tuple[int, int]) -> int:
    return sum(bool(amount >= limit) for limit in limits)


def _arrays(records: Records[DiskArray]) -> Iterator[NDArray[Any]]:
    at_once = max(1, _BYTES_AT_ONCE // math.prod(records.store.shape[1:]))
    for start in range(0, len(records), at_once):
        yield from records.store[records.rows[start : start + at_once]]


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:12]

"""Private records that are also in a public set. Pretraining would learn them without any protection."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mixmin.data.disk_array import DiskArray
from mixmin.data.documents import Document
from mixmin.data.records import Records

_BYTES_AT_ONCE = 2**24
_NAMED = 3
# Anyone may write "Thanks, see you tomorrow".
_FEWEST_LETTERS = 40
_NOT_LETTERS = re.compile(r"[\W_]+")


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
    """Records match if their files do or, for images read to one shape, if their pixels do."""
    private_pixels = list(_pixel_hashes(private))
    found = []
    for name, records in public.items():
        contents, pixels = set(records.contents), set(_pixel_hashes(records)) - {None}
        pairs = enumerate(zip(private.contents, private_pixels, strict=True))
        if shared := [at for at, (content, picture) in pairs if content in contents or picture in pixels]:
            units = () if private.ids is None else private.ids[shared]
            found.append(Overlap(name, tuple(shared), tuple(dict.fromkeys(units))))
    return found


def document_overlaps(private: Iterable[Document], public: Mapping[str, Iterable[Document]]) -> list[Overlap]:
    """Documents match if their letters and digits do, whatever the case, spacing and punctuation.

    Each iterable is read once, so pass only as much of a public set as pretraining will take.
    """
    by_hash: dict[bytes | None, list[tuple[int, str | None]]] = {}
    for at, document in enumerate(private):
        if key := _text_hash(document.text):
            by_hash.setdefault(key, []).append((at, document.unit))
    found = []
    for name, documents in public.items():
        keys = {key for document in documents if (key := _text_hash(document.text)) in by_hash}
        if shared := sorted(match for key in keys for match in by_hash[key]):
            units = dict.fromkeys(unit for _, unit in shared if unit is not None)
            found.append(Overlap(name, tuple(at for at, _ in shared), tuple(units)))
    return found


def _pixel_hashes(records: Records[object]) -> Iterator[bytes | None]:
    """None where there are no pixels, or where all are alike and so say nothing of anyone."""
    store = records.store
    if not isinstance(store, DiskArray):
        yield from [None] * len(records)
        return
    at_once = max(1, _BYTES_AT_ONCE // int(np.prod(store.shape[1:])))
    for start in range(0, len(records), at_once):
        for pixels in store[records.rows[start : start + at_once]]:
            yield _hash(pixels.tobytes()) if pixels.min() < pixels.max() else None


def _text_hash(text: str) -> bytes | None:
    letters = _NOT_LETTERS.sub("", unicodedata.normalize("NFKC", text).casefold())
    return _hash(letters.encode()) if len(letters) >= _FEWEST_LETTERS else None


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:12]

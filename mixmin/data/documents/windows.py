"""Private documents as the windows that a language model reads."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mixmin.data.disk_array import Indices
from mixmin.data.documents.tokens import Texts, TokenStore
from proxies.text import PAD, Windows


@dataclass(frozen=True)
class RecordWindows:
    """Each record cut into windows that overlap by a token, so that every token is predicted once.

    No window holds two records, and so none holds two units' text.
    """

    store: TokenStore
    length: int
    records: Indices
    """For each window, the index of its record."""
    starts: Indices
    stops: Indices

    @classmethod
    def of(cls, records: Texts, length: int) -> RecordWindows:
        starts, stops = records.store.bounds[records.rows].T
        counts = -((starts + 1 - stops) // (length - 1))
        owners = np.repeat(np.arange(len(records)), counts)
        window_numbers = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        if (answers := records.store.answers) is None:
            firsts = starts[owners] + window_numbers * (length - 1)
            return cls(records.store, length, owners, firsts, np.minimum(firsts + length, stops[owners]))
        # A chat is cut from its end, which keeps the last answer with as much of its prompt as fits.
        ends = stops[owners] - window_numbers * (length - 1)
        firsts = np.maximum(ends - length, starts[owners])
        before, up_to = (np.searchsorted(answers, at, side="right") for at in (firsts + 1, ends - 1))
        kept = (before % 2 == 1) | (before < up_to)
        return cls(records.store, length, owners[kept], firsts[kept], ends[kept])

    @classmethod
    def one_of_each(cls, records: Texts, length: int) -> RecordWindows:
        """A short record whole, and of a longer one a full window, placed by the hash of its own text.

        Of a chat, the last answer stands for the record.
        """
        starts, stops = records.store.bounds[records.rows].T
        if (answers := records.store.answers) is not None:
            starts = answers[np.searchsorted(answers, stops) - 1] - 1
        hashes = np.array([int(content[:12], 16) for content in records.contents], dtype=np.int64)
        firsts = starts + hashes % np.maximum(stops - starts - length + 1, 1)
        return cls(records.store, length, np.arange(len(records)), firsts, np.minimum(firsts + length, stops))

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, rows: Indices, /) -> Windows:
        return self.store.read(self.starts[rows], self.stops[rows], self.length)

    def targets(self, rows: Indices) -> Windows:
        """The windows with `PAD` for each token that is only context, as a chat's prompts are."""
        if self.store.answers is None:
            return self[rows]
        positions = self.starts[rows, None] + np.arange(self.length)
        return np.where(np.searchsorted(self.store.answers, positions, side="right") % 2, self[rows], PAD)

"""The public text of a source, as the windows that proxies and pretraining read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from mixmin.data.disk_array import Indices
from mixmin.data.documents.tokens import TokenStore
from proxies.text import PAD, Windows


class Chunks(Protocol):
    """Rows of `length` tokens."""

    @property
    def length(self) -> int: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Indices, /) -> Windows: ...


class Corpus:
    """The tokens of all public sets, numbered through."""

    def __init__(self, stores: Sequence[TokenStore]) -> None:
        self.stores = stores
        self.offsets: Indices = np.cumsum([0, *(len(store.tokens) for store in stores)])

    def sets_of(self, positions: Indices) -> Indices:
        return np.searchsorted(self.offsets, positions, side="right") - 1

    def __getitem__(self, positions: Indices) -> Indices:
        sets, tokens = self.sets_of(positions), np.empty_like(positions)
        for index in np.flatnonzero(np.bincount(sets.ravel())).tolist():
            inside = sets == index
            tokens[inside] = self.stores[index].tokens[positions[inside] - self.offsets[index]]
        return tokens


@dataclass(frozen=True)
class Domain:
    """Spans of the corpus, joined and cut into windows of `length` tokens."""

    corpus: Corpus
    starts: Indices
    stops: Indices
    length: int

    @cached_property
    def _ends(self) -> Indices:
        return np.cumsum(self.stops - self.starts)

    @cached_property
    def tokens_by_set(self) -> Indices:
        counts = np.bincount(
            self.corpus.sets_of(self.starts), self.stops - self.starts, len(self.corpus.stores)
        )
        return counts.astype(np.int64)

    def __len__(self) -> int:
        """Tokens that fill no window are left out, unless they are all there is."""
        return max(1, int(self._ends[-1]) // self.length)

    def __getitem__(self, rows: Indices, /) -> Windows:
        wanted = rows[:, None] * self.length + np.arange(self.length)
        inside = np.minimum(wanted, self._ends[-1] - 1)
        spans = np.searchsorted(self._ends, inside, side="right")
        tokens = self.corpus[self.stops[spans] - (self._ends[spans] - inside)]
        return np.where(wanted == inside, tokens, PAD)

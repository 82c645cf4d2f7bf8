"""Smoothed n-gram models of many sources, counted and applied together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from proxies.base import Inputs, State
from proxies.text import PAD, Windows

Codes = NDArray[np.int64]

_MAX_TOKENS = 2**25
_CELLS_AT_ONCE = 2**22


class NgramProxies:
    """Each order backs off to the one below with a Dirichlet prior, and unigrams to those of all sources.

    With h' the history h without its oldest token, p(w | h) = (count(h w) + a p(w | h')) / (count(h) + a).

    Args:
        vocab_size: tokens are below this.
        order: the n of the n-grams.
        smoothing: the a above. For unigrams it is the size of the vocabulary.
    """

    def __init__(self, vocab_size: int, *, order: int = 2, smoothing: float = 100.0) -> None:
        if not (isinstance(order, int) and order >= 1 and vocab_size**order < 2**63):
            raise ValueError(f"order must be at least 1, and {vocab_size} to its power below 2**63")
        if not 0 < smoothing < np.inf:
            raise ValueError(f"smoothing must be above 0, not {smoothing}")
        self._vocab_size, self._order, self._smoothing = vocab_size, order, smoothing

    def fit(self, sources: Sequence[Inputs]) -> None:
        """Of a source larger than its share of 33 million tokens, evenly spaced windows are counted."""
        counted: list[list[tuple[Codes, Codes]]] = [[] for _ in range(self._order)]
        for source in sources:
            length = source[np.arange(1)].shape[1]
            most = min(len(source), max(1, _MAX_TOKENS // len(sources) // length))
            windows = source[np.arange(most) * len(source) // most]
            for size, found in enumerate(counted, start=1):
                codes = self._codes(windows, size)
                found.append(np.unique(codes[codes >= 0], return_counts=True))
        state = {}
        for size, found in enumerate(counted, start=1):
            state[f"{size}/codes"] = np.concatenate([codes for codes, _ in found])
            state[f"{size}/counts"] = np.concatenate([counts for _, counts in found]).astype(np.float32)
            state[f"{size}/entries"] = np.array([len(codes) for codes, _ in found])
        self.load_state_dict(state)

    def log_likelihoods(self, windows: Windows) -> NDArray[np.float64]:
        at_once = max(1, _CELLS_AT_ONCE // (windows.shape[1] * self._num_sources))
        parts = [self._score(windows[start : start + at_once]) for start in range(0, len(windows), at_once)]
        return np.concatenate([np.empty((0, self._num_sources)), *parts])

    def state_dict(self) -> State:
        return self._state

    def load_state_dict(self, state: State) -> None:
        self._state, self._num_sources = state, len(state["1/entries"])
        self._tables = []
        for size in range(1, self._order + 1):
            codes, counts = state[f"{size}/codes"], state[f"{size}/counts"]
            sources = np.repeat(np.arange(self._num_sources), state[f"{size}/entries"])
            self._tables.append(
                [
                    _Table(keys, sources, counts, self._num_sources)
                    for keys in (codes, codes // self._vocab_size)
                ]
            )
        pooled = np.bincount(state["1/codes"], state["1/counts"], self._vocab_size) + 0.5
        self._pooled = (pooled / pooled.sum()).astype(np.float32)

    def _score(self, windows: Windows) -> NDArray[np.float64]:
        """Each token gets the longest n-gram that its window has room for."""
        codes = [self._codes(windows, size) for size in range(1, self._order + 1)]
        totals = np.zeros((len(windows), self._num_sources))
        known, chances = np.arange(self._vocab_size), self._pooled[:, None]
        for size, (own, (ngrams, histories)) in enumerate(zip(codes, self._tables, strict=True), start=1):
            distinct = np.unique(own[own >= 0])
            below = chances[np.searchsorted(known, distinct % self._vocab_size ** max(size - 1, 1))]
            prior = np.float32(self._vocab_size if size == 1 else self._smoothing)
            chances = ngrams[distinct]
            chances += prior * below
            chances /= histories[distinct // self._vocab_size] + prior
            known = distinct
            longest = (own >= 0) if size == self._order else (own >= 0) & (codes[size] < 0)
            used, columns = np.unique(np.searchsorted(distinct, own[longest]), return_inverse=True)
            occurrences = sparse.csr_array(
                (np.ones(len(columns)), (np.nonzero(longest)[0], columns)), shape=(len(windows), len(used))
            )
            totals += occurrences @ np.log(chances[used])
        return totals

    def _codes(self, windows: Windows, size: int) -> Codes:
        """The n-gram that ends at each token as one number, or -1 where there is none to predict."""
        codes = np.zeros_like(windows)
        for back in range(size):
            codes += np.roll(windows, back, axis=1) * self._vocab_size**back
        codes[windows == PAD] = -1
        codes[:, : max(size - 1, 1)] = -1
        return codes


class _Table:
    """Counts by key and source."""

    def __init__(self, keys: Codes, sources: Codes, counts: NDArray[Any], num_sources: int) -> None:
        distinct, rows = np.unique(keys, return_inverse=True)
        # The last row is empty, and stands for every key that no source has.
        self._keys = np.append(distinct, np.iinfo(np.int64).max)
        self._counts = sparse.csr_array((counts, (rows, sources)), shape=(len(self._keys), num_sources))

    def __getitem__(self, keys: Codes) -> NDArray[np.float32]:
        rows = np.searchsorted(self._keys, keys)
        rows[self._keys[rows] != keys] = len(self._keys) - 1
        found: NDArray[np.float32] = self._counts[rows].toarray()
        return found

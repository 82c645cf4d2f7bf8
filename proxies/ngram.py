"""Smoothed n-gram models of many sources, counted and applied together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from proxies.base import Inputs, State
from proxies.text import PAD, Windows

Codes = NDArray[np.int64]
Entries = tuple[Codes, NDArray[np.float64]]
"""Sorted codes, and a value for each."""

_MAX_TOKENS = 2**25
_CELLS_AT_ONCE = 2**24


class NgramProxies:
    """Each order backs off to the one below with a Dirichlet prior, and unigrams to those of all sources.

    With h' the history h without its oldest token, p(w | h) = (count(h w) + a p(w | h')) / (count(h) + a).
    Its logarithm is log p(w | h') plus a term for h and a term for h w, each of them 0 where its count is.
    So a text's score is a sum of rows from sparse tables.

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
        counted = [self._count(source, _MAX_TOKENS // len(sources)) for source in sources]
        pooled = np.full(self._vocab_size, 0.5)
        for (tokens, counts), *_ in counted:
            pooled[tokens] += counts
        pooled /= pooled.sum()
        state: State = {"pooled": pooled}
        for index, parts in enumerate(zip(*(self._terms(counts, pooled) for counts in counted), strict=True)):
            state[f"{index}/codes"] = np.concatenate([codes for codes, _ in parts])
            state[f"{index}/terms"] = np.concatenate([terms for _, terms in parts], dtype=np.float32)
            state[f"{index}/lengths"] = np.array([len(codes) for codes, _ in parts])
        self.load_state_dict(state)

    def log_likelihoods(self, windows: Windows) -> NDArray[np.float64]:
        at_once = max(1, _CELLS_AT_ONCE // (windows.shape[1] * self._num_sources))
        parts = [self._score(windows[start : start + at_once]) for start in range(0, len(windows), at_once)]
        return np.concatenate([np.empty((0, self._num_sources)), *parts])

    def state_dict(self) -> State:
        return self._state

    def load_state_dict(self, state: State) -> None:
        self._state, self._num_sources = state, len(state["0/lengths"])
        self._tables = [
            _Table(*(state[f"{index}/{part}"] for part in ("codes", "terms", "lengths")))
            for index in range(2 * self._order)
        ]

    def _count(self, source: Inputs, max_tokens: int) -> list[Entries]:
        most = min(len(source), max(1, max_tokens // source[np.arange(1)].shape[1]))
        windows = source[np.arange(most) * len(source) // most]
        every = (self._codes(windows, size) for size in range(1, self._order + 1))
        distinct = (np.unique(codes[codes >= 0], return_counts=True) for codes in every)
        return [(codes, counts.astype(np.float64)) for codes, counts in distinct]

    def _terms(self, counted: list[Entries], pooled: NDArray[np.float64]) -> Iterator[Entries]:
        """For each order, those of one source's n-grams and then those of their histories."""
        known, probabilities = np.arange(self._vocab_size), pooled
        for size, (codes, counts) in enumerate(counted, start=1):
            prior = self._vocab_size if size == 1 else self._smoothing
            below = probabilities[np.searchsorted(known, codes % self._vocab_size ** max(size - 1, 1))]
            histories, history_of = np.unique(codes // self._vocab_size, return_inverse=True)
            totals = np.bincount(history_of, counts)
            yield codes, np.log1p(counts / (prior * below))
            yield histories, -np.log1p(totals / prior)
            known, probabilities = codes, (counts + prior * below) / (totals[history_of] + prior)

    def _score(self, windows: Windows) -> NDArray[np.float64]:
        predicted = windows[:, 1:]
        pooled = np.log(
            self._state["pooled"][predicted], where=predicted != PAD, out=np.zeros(predicted.shape)
        )
        totals: NDArray[np.float64] = pooled.sum(axis=1, keepdims=True)
        for size, ngrams, histories in zip(count(1), self._tables[::2], self._tables[1::2]):
            codes = self._codes(windows, size)
            totals = totals + ngrams.sums(codes) + histories.sums(codes // self._vocab_size)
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
    """Terms by code and source, from those of each source end to end."""

    def __init__(self, codes: Codes, terms: NDArray[np.float32], lengths: Codes) -> None:
        distinct, rows = np.unique(codes, return_inverse=True)
        # The last row is empty, and stands for every code that no source has.
        self._codes = np.append(distinct, np.iinfo(np.int64).max)
        sources = np.repeat(np.arange(len(lengths)), lengths)
        self._terms = sparse.csr_array((terms, (rows, sources)), shape=(len(self._codes), len(lengths)))

    def sums(self, codes: Codes) -> NDArray[np.float32]:
        """[windows, sources]: the terms of each window's codes, summed."""
        present = codes >= 0
        distinct, columns = np.unique(codes[present], return_inverse=True)
        rows = np.searchsorted(self._codes, distinct)
        rows[self._codes[rows] != distinct] = len(self._codes) - 1
        ends = np.concatenate([[0], np.cumsum(present.sum(axis=1))])
        occurrences = sparse.csr_array(
            (np.ones(len(columns), np.float32), columns, ends), shape=(len(codes), len(distinct))
        )
        return np.asarray(occurrences @ self._terms[rows].toarray())

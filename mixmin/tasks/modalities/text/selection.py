"""Tokens as the sources, and the public windows whose tokens together come closest to a mixture of them.

The text that helps is a few windows in every set and cluster, so choosing windows gains more than weighting
groups of them. It is importance resampling (Xie et al., arXiv:2302.03169), done in rounds.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from mixmin.config.schema import Config
from mixmin.data.disk_array import Indices
from mixmin.data.documents.tokens import TokenStore, Vocabulary
from mixmin.data.documents.windows import RecordWindows
from mixmin.data.sources import SINGLE_OUTPUT, Sources, Weights
from mixmin.errors import InputError
from mixmin.tasks.modalities.text.domains import Corpus, Domain
from proxies.text import PAD

_MAX_SOURCES = 2048
_ROUNDS = 8
_TOKENS_AT_ONCE = 2**20
# A choice of most windows is no choice, so past this share they are repeated, as often as does little harm.
_LARGEST_SHARE, _HARMLESS_REPEATS = 0.25, 4


def is_a_choice(sets: Iterable[TokenStore], config: Config) -> bool:
    """Whether pretraining can leave out half of the windows or more."""
    available = sum(len(store.tokens) // config.model.max_length for store in sets)
    return 2 * _num_chosen(available, config) <= available


def _num_chosen(available: int, config: Config) -> int:
    drawn = config.pretrain.steps * config.pretrain.batch_size
    fewest = drawn / (config.mixture.max_repeats or _HARMLESS_REPEATS)
    return max(1, min(math.ceil(max(fewest, min(drawn, _LARGEST_SHARE * available))), drawn, available))


@dataclass(frozen=True)
class Selection:
    """The commonest public tokens are a source each, and all others together are the last one."""

    corpus: Corpus
    vocabulary: Vocabulary
    config: Config
    _chosen: dict[bytes, Domain] = field(default_factory=dict)

    @cached_property
    def sources(self) -> Sources:
        tokens, decode = self._commonest.tolist(), self.vocabulary.tokenizer.decode
        names = ["-".join([f"token{token}", *re.findall(r"\w+", decode([token]))]) for token in tokens]
        offered = np.ones((1, len(names) + 1), dtype=np.bool_)
        counts = np.bincount(self._source_of, self._public_counts, offered.size) + 0.5
        return Sources(
            outputs=(SINGLE_OUTPUT,),
            names=(*names, "other-tokens"),
            offered=offered,
            namesakes=~offered,
            domains=np.zeros(offered.size, dtype=np.int64),
            domain_sizes=np.array([self._num_chosen]),
            frequencies=counts / counts.sum(),
        )

    def log_counts(self, windows: RecordWindows, num_records: int) -> NDArray[np.float32]:
        """[records, sources], of the tokens that are predicted."""
        counts = np.zeros((num_records, len(self.sources.names)), dtype=np.float32)
        at_once = _TOKENS_AT_ONCE // windows.length + 1
        for start in range(0, len(windows), at_once):
            rows = np.arange(start, min(start + at_once, len(windows)))
            targets = windows.targets(rows)[:, 1:]
            owners = np.broadcast_to(windows.records[rows, None], targets.shape)
            np.add.at(
                counts, (owners[targets != PAD], self._source_of[targets[targets != PAD]]), np.float32(1)
            )
        with np.errstate(divide="ignore"):
            return np.log(counts, out=counts)

    def domain(self, weights: Weights) -> Domain:
        if (key := weights.tobytes()) not in self._chosen:
            starts, length = self._choose(weights[0]), self.config.model.max_length
            self._chosen[key] = Domain(self.corpus, starts, starts + length, length)
        return self._chosen[key]

    def _choose(self, wanted: Weights) -> Indices:
        """Each round takes the windows richest in the tokens that those taken so far have too few of."""
        length, public = self.config.model.max_length, self.sources.frequencies
        assert public is not None
        have, free = public * length * self._num_chosen / _ROUNDS, np.ones(len(self._starts), dtype=np.bool_)
        for part in filter(len, np.array_split(range(self._num_chosen), _ROUNDS)):
            gains = np.log(np.maximum(wanted, 1e-3 * public) / have).astype(np.float32)[self._source_of]
            scores = np.concatenate([gains[block].sum(axis=1) for block in self._blocks()])
            best = np.argpartition(np.where(free, -scores, np.inf), len(part) - 1)[: len(part)]
            free[best] = False
            for starts in np.array_split(self._starts[best], len(best) * length // _TOKENS_AT_ONCE + 1):
                tokens = self.corpus[starts[:, None] + np.arange(length)]
                have += np.bincount(self._source_of[tokens.ravel()], minlength=len(have))
        return self._starts[~free]

    def _blocks(self) -> Iterator[Indices]:
        """All full windows, in the order of `_starts`."""
        length = self.config.model.max_length
        for store in self.corpus.stores:
            windows = store.tokens[: len(store.tokens) // length * length].reshape(-1, length)
            yield from np.array_split(windows, windows.size // _TOKENS_AT_ONCE + 1)

    @cached_property
    def _starts(self) -> Indices:
        length, offsets = self.config.model.max_length, self.corpus.offsets
        starts = np.concatenate(
            [np.arange(start, stop - length + 1, length) for start, stop in pairwise(offsets)]
        )
        if not len(starts):
            raise InputError(f"public: no set fills a window of {length} tokens; lower model.max_length")
        return starts

    @cached_property
    def _num_chosen(self) -> int:
        return _num_chosen(len(self._starts), self.config)

    @cached_property
    def _public_counts(self) -> Indices:
        size = self.vocabulary.size
        return sum(
            (np.bincount(block.ravel(), minlength=size) for block in self._blocks()), np.zeros(size, int)
        )

    @cached_property
    def _commonest(self) -> Indices:
        order = np.argsort(-self._public_counts, kind="stable")[: _MAX_SOURCES - 1]
        return order[self._public_counts[order] > 0]

    @cached_property
    def _source_of(self) -> Indices:
        """By token."""
        found = np.full(self.vocabulary.size, len(self._commonest))
        found[self._commonest] = np.arange(len(self._commonest))
        return found

"""The sources of a text mixture: whole sets, parts of them, or clusters. No private data comes near them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from mixmin.config.schema import Config
from mixmin.data.documents.tokens import TokenStore, Vocabulary, read_public_tokens
from mixmin.data.sources import MAX_SOURCES, SINGLE_OUTPUT, Sources, Weights
from mixmin.errors import InputError
from mixmin.storage import digest
from mixmin.tasks.modalities.text.clusters import cluster_names, find_clusters, members_of
from mixmin.tasks.modalities.text.pools import Corpus, Pool
from mixmin.tasks.modalities.text.selection import Selection


@dataclass(frozen=True)
class TextSources:
    sets: Mapping[str, TokenStore]
    pools: Mapping[str, Pool]
    """By the name of the source."""
    digest: str
    words: Mapping[str, list[str]] = field(default_factory=dict)
    """Of each cluster."""
    selection: Selection | None = None
    """In place of `pools`, where the sources are tokens."""

    def pools_for(self, weights: Weights) -> list[Pool]:
        return [self.selection.pool(weights)] if self.selection else list(self.pools.values())

    @cached_property
    def sources(self) -> Sources:
        if self.selection:
            return self.selection.sources
        offered = np.ones((1, len(self.pools)), dtype=np.bool_)
        sizes = np.array([len(pool) for pool in self.pools.values()])
        return replace(Sources.unsized([SINGLE_OUTPUT], list(self.pools), offered), pool_sizes=sizes)

    def describe(self, weights: Weights) -> dict[str, object]:
        if not self.sets:
            return {}
        tokens = np.array([pool.tokens_by_set for pool in self.pools_for(weights)])
        shares = tokens / tokens.sum(axis=1, keepdims=True)
        by_pool = np.bincount(self.sources.pools, weights[0])
        by_set = {"by_set": dict(zip(self.sets, (by_pool @ shares).tolist(), strict=True))}
        clusters = {
            name: {"words": words, "tokens": int(tokens[row].sum()), "sets": self._origins(shares[row])}
            for row, (name, words) in enumerate(self.words.items())
        }
        return by_set | ({"clusters": clusters} if clusters else {})

    def _origins(self, shares: Weights) -> dict[str, float]:
        names = list(self.sets)
        return {
            names[at]: round(float(shares[at]), 4) for at in np.argsort(-shares, kind="stable") if shares[at]
        }


def text_sources(
    config: Config, vocabulary: Vocabulary, cache: Path, held_out: Mapping[str, frozenset[str]]
) -> TextSources:
    length, mixture = config.model.max_length, config.mixture
    # Sorted, so that the order in which a config lists the sets changes nothing.
    sets = {
        name: read_public_tokens(spec, vocabulary, cache, held_out.get(name, frozenset()))
        for name, spec in sorted(config.public.items())
    }
    corpus = Corpus(list(sets.values()))
    contents = digest(vocabulary.digest, {name: store.digest for name, store in sets.items()})
    # A mixture that is not learned is a baseline, and stays one of the sets.
    if sets and mixture.rule == "tokens" and mixture.method in ("learned", "fixed"):
        selection = Selection(corpus, vocabulary, config)
        return TextSources(sets, {}, digest(contents, length, "tokens"), selection=selection)
    if mixture.clusters is None:
        return TextSources(sets, _named_pools(sets, corpus, length), digest(contents, length))

    size = mixture.chunk_size or length
    ranges = zip(corpus.offsets[:-1], corpus.offsets[1:], strict=True)
    starts = np.concatenate([np.arange(start, stop - size + 1, size) for start, stop in ranges])
    if len(starts) < mixture.clusters:
        raise InputError(
            f"mixture.clusters: the public text has only {len(starts):,} chunks of {size} tokens; "
            "ask for fewer clusters, or a smaller mixture.chunk_size"
        )
    chunks = Pool(corpus, starts, starts + size, size)
    labels, words = find_clusters(chunks, mixture.clusters, vocabulary.tokenizer, cache, contents, size)
    names = cluster_names(words)
    pools = {
        name: Pool(corpus, starts[members], starts[members] + size, length)
        for name, members in zip(names, members_of(labels), strict=True)
    }
    identity = digest(contents, length, size, labels.astype("<i4").tobytes())
    return TextSources(sets, pools, identity, dict(zip(names, words, strict=True)))


def _named_pools(sets: Mapping[str, TokenStore], corpus: Corpus, length: int) -> dict[str, Pool]:
    pools = {}
    for (name, store), offset in zip(sets.items(), corpus.offsets, strict=False):
        bounds = {f"{name}/{value}": store.bounds[rows] for value, rows in sorted(store.groups.items())}
        for source, spans in (bounds or {name: np.array([[0, len(store.tokens)]])}).items():
            pools[source] = Pool(corpus, spans[:, 0] + offset, spans[:, 1] + offset, length)
    if len(pools) > MAX_SOURCES:
        raise InputError(f"public: split_by gives {len(pools):,} sources, and the limit is {MAX_SOURCES:,}")
    return pools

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
from mixmin.tasks.modalities.text.domains import Corpus, Domain
from mixmin.tasks.modalities.text.selection import Selection


@dataclass(frozen=True)
class TextSources:
    sets: Mapping[str, TokenStore]
    domains: Mapping[str, Domain]
    """By the name of the source."""
    digest: str
    words: Mapping[str, list[str]] = field(default_factory=dict)
    """Of each cluster."""
    selection: Selection | None = None
    """In place of `domains`, where the sources are tokens."""

    def domains_for(self, weights: Weights) -> list[Domain]:
        return [self.selection.domain(weights)] if self.selection else list(self.domains.values())

    @cached_property
    def sources(self) -> Sources:
        if self.selection:
            return self.selection.sources
        offered = np.ones((1, len(self.domains)), dtype=np.bool_)
        sizes = np.array([len(domain) for domain in self.domains.values()])
        return replace(Sources.unsized([SINGLE_OUTPUT], list(self.domains), offered), domain_sizes=sizes)

    def describe(self, weights: Weights) -> dict[str, object]:
        if not self.sets:
            return {}
        tokens = np.array([domain.tokens_by_set for domain in self.domains_for(weights)])
        shares = tokens / tokens.sum(axis=1, keepdims=True)
        by_domain = np.bincount(self.sources.domains, weights[0])
        by_set = {"by_set": dict(zip(self.sets, (by_domain @ shares).tolist(), strict=True))}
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
        return TextSources(sets, _named_domains(sets, corpus, length), digest(contents, length))

    size = mixture.chunk_size or length
    ranges = zip(corpus.offsets[:-1], corpus.offsets[1:], strict=True)
    starts = np.concatenate([np.arange(start, stop - size + 1, size) for start, stop in ranges])
    if len(starts) < mixture.clusters:
        raise InputError(
            f"mixture.clusters: the public text has only {len(starts):,} chunks of {size} tokens; "
            "ask for fewer clusters, or a smaller mixture.chunk_size"
        )
    chunks = Domain(corpus, starts, starts + size, size)
    labels, words = find_clusters(chunks, mixture.clusters, vocabulary.tokenizer, cache, contents, size)
    names = cluster_names(words)
    domains = {
        name: Domain(corpus, starts[members], starts[members] + size, length)
        for name, members in zip(names, members_of(labels), strict=True)
    }
    identity = digest(contents, length, size, labels.astype("<i4").tobytes())
    return TextSources(sets, domains, identity, dict(zip(names, words, strict=True)))


def _named_domains(sets: Mapping[str, TokenStore], corpus: Corpus, length: int) -> dict[str, Domain]:
    domains = {}
    for (name, store), offset in zip(sets.items(), corpus.offsets, strict=False):
        bounds = {f"{name}/{value}": store.bounds[rows] for value, rows in sorted(store.groups.items())}
        for source, spans in (bounds or {name: np.array([[0, len(store.tokens)]])}).items():
            domains[source] = Domain(corpus, spans[:, 0] + offset, spans[:, 1] + offset, length)
    if len(domains) > MAX_SOURCES:
        raise InputError(f"public: split_by gives {len(domains):,} sources, and the limit is {MAX_SOURCES:,}")
    return domains

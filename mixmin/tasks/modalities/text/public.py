"""A run's tokenizer, and its public text."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from mixmin.data.documents import Document, read_documents
from mixmin.data.documents.tokens import Texts, TokenStore, Vocabulary, content_of, read_public_tokens
from mixmin.data.overlap import Overlap, document_overlaps
from mixmin.data.records import Records, string_array
from mixmin.data.sources import Sources, Weights
from mixmin.models.stored import StoredModel
from mixmin.progress import log
from mixmin.tasks.base import Context
from mixmin.tasks.modalities.text import models
from mixmin.tasks.modalities.text.domains import Domain
from mixmin.tasks.modalities.text.selection import Selection
from mixmin.tasks.modalities.text.sources import TextSources, text_sources
from mixmin.tasks.modalities.text.tokenizer import train_vocabulary


class PublicText:
    """All that follows from the starting model's files and the public sets. Each is read on first use."""

    def __init__(self, context: Context) -> None:
        self._config, self._cache = context.config, context.public_cache
        self._held_out: dict[str, frozenset[str]] = {}

    @cached_property
    def stored(self) -> StoredModel | None:
        return models.locate(self._config.model)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if size := models.new_vocab_size(self._config.model):
            return train_vocabulary(self._config.public, size, self._cache)
        return models.published_vocabulary(self._config.model, self.stored)

    @cached_property
    def _sources(self) -> TextSources:
        return text_sources(self._config, self.vocabulary, self._cache, self._held_out)

    @property
    def sets(self) -> Mapping[str, TokenStore]:
        return self._sources.sets

    @property
    def domains(self) -> Mapping[str, Domain]:
        return self._sources.domains

    def domains_for(self, weights: Weights) -> list[Domain]:
        return self._sources.domains_for(weights)

    @property
    def selection(self) -> Selection | None:
        return self._sources.selection

    @property
    def sources(self) -> Sources:
        return self._sources.sources

    @property
    def digest(self) -> str:
        return self._sources.digest

    @property
    def digest_in_any_order(self) -> str:
        """Documents are joined end to end and cut into windows, so another order is other data."""
        return self.digest

    def describe(self, weights: Weights) -> dict[str, object]:
        return self._sources.describe(weights)

    def overlaps(self, records: Texts) -> list[Overlap]:
        """Decoded from the caches, which hold just what pretraining can draw."""
        public = {
            name: map(Document, store.documents(range(len(store.bounds)), self.vocabulary))
            for name, store in self.sets.items()
        }
        units = [None] * len(records) if records.ids is None else records.ids
        private = map(Document, records.store.documents(records.rows, self.vocabulary), units)
        return document_overlaps(private, public)

    def hold_out(self, choose: Callable[[Texts], NDArray[np.bool_]]) -> Texts:
        """From the set with most documents, among those with a `unit` if any has one."""
        public, cache = self._config.public, self._cache
        stores = {name: read_public_tokens(public[name], self.vocabulary, cache) for name in sorted(public)}
        name = max(stores, key=lambda name: (public[name].unit is not None, len(stores[name].bounds)))
        log.info("The rehearsal's private text comes from public.%s", name)
        origin, size = public[name], len(stores[name].bounds)
        found = [(content_of(one), one.unit or "") for one in islice(read_documents(origin, cache), size)]
        records = Records(
            store=stores[name],
            rows=np.arange(size),
            contents=string_array([content for content, _ in found]),
            ids=string_array([unit for _, unit in found]) if origin.unit else None,
            labels=np.empty((size, 0), dtype=np.int8),
        )
        held = records.select(choose(records))
        taken = frozenset([*held.contents, *held.split_ids])
        self._held_out = {other: taken for other, spec in public.items() if spec.path == origin.path}
        return held

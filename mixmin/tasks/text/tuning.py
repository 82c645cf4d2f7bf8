"""What a sweep needs of text: a loss for each record, and public documents that stand in for private ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mixmin.config.data import Public
from mixmin.data.documents import read_documents
from mixmin.data.documents.tokens import Texts, Vocabulary, content_of, read_public_tokens
from mixmin.data.records import Records, string_array
from mixmin.progress import log


def nats_per_character(
    nats: NDArray[np.float64], records: Texts, vocabulary: Vocabulary
) -> NDArray[np.float64]:
    """Not for a token, since a smaller vocabulary would then win by having easier tokens."""
    lengths = [len(text) for text in records.store.documents(records.rows, vocabulary)]
    return np.asarray(nats / np.maximum(lengths, 1))


def hold_out(
    public: Mapping[str, Public],
    vocabulary: Vocabulary,
    cache: Path,
    choose: Callable[[Texts], NDArray[np.bool_]],
) -> tuple[Texts, dict[str, frozenset[str]]]:
    """Documents of the set that has most, of those with a `unit` if any has one, and what each set loses."""
    stores = {name: read_public_tokens(spec, vocabulary, cache) for name, spec in sorted(public.items())}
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
    return held, {other: taken for other, spec in public.items() if spec.path == origin.path}

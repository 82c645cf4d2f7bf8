"""Clusters of public chunks, by k-means on the cosine of their TF-IDF vectors.

The machine that pretrains must find the clusters that the weights were learned for. Sums of floats differ
with the processor and the number of threads, and k-means magnifies that, so all sums here are of whole
numbers small enough to be exact. This is why scikit-learn's k-means is not used.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from tokenizers import Tokenizer

from mixmin.data.disk_array import Indices
from mixmin.errors import explained
from mixmin.progress import log, track
from mixmin.storage import cached, digest, read_json, write_json
from mixmin.tasks.modalities.text.domains import Chunks
from mixmin.tasks.modalities.text.words import typical_words
from proxies.text import PAD, Windows

_CACHE_FORMAT = 1
_WORDS_IN_A_NAME = 3
_FITTED_TOKENS = 2**22
_ROUNDS = 12
# Vectors have these norms, so that a dot product stays below 2**24, where float32 is exact.
_CHUNK_NORM, _CENTRE_NORM = 2**9, 2**14
_CELLS_AT_ONCE = 2**22


def find_clusters(
    chunks: Chunks, count: int, tokenizer: Tokenizer, cache: Path, *inputs: object
) -> tuple[Indices, list[list[str]]]:
    """Each chunk's cluster, and each cluster's typical words. `inputs` are all that the chunks depend on."""

    def build(partial: Path) -> None:
        log.info("Clustering %s chunks of public text", f"{len(chunks):,}")
        labels = cluster(chunks, count, max(tokenizer.get_vocab().values()) + 1)
        np.save(partial / "labels.npy", labels.astype(np.int32))
        words = typical_words(chunks, members_of(labels), tokenizer)
        write_json(partial / "words.json", {"format": 1, "words": words})

    folder = cached(cache / "clusters" / digest(_CACHE_FORMAT, *inputs, count), build)
    with explained(f"the cache {folder} is damaged; delete it, and it will be made again"):
        return np.load(folder / "labels.npy"), read_json(folder / "words.json")["words"]


def cluster_names(words: list[list[str]]) -> list[str]:
    """With their words, so that weights for other clusters name unknown sources, and are refused."""
    return ["-".join([f"cluster{index}", *top[:_WORDS_IN_A_NAME]]) for index, top in enumerate(words)]


def members_of(labels: Indices) -> list[Indices]:
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])


def cluster(chunks: Chunks, num_clusters: int, vocab_size: int) -> Indices:
    """Each chunk's cluster. Clusters that end up empty are dropped, and the rest numbered from 0."""
    size = min(len(chunks), max(_FITTED_TOKENS // chunks.length, 16 * num_clusters))
    counts = token_counts(chunks[np.arange(size) * len(chunks) // size], vocab_size)
    frequencies = np.bincount(counts.indices, minlength=vocab_size)
    rarity = np.rint(16 * np.log((size + 1) / (frequencies + 1))) + 16
    vectors = _vectors(counts, rarity)
    nearest = _nearest(vectors, _unit_columns(vectors[np.arange(num_clusters) * size // num_clusters]))
    for _ in track(range(_ROUNDS), "Clustering"):
        members = sparse.csr_array((np.ones(size), (nearest, np.arange(size))), shape=(num_clusters, size))
        centres = _unit_columns(members @ vectors)
        nearest = _nearest(vectors, centres)
    at_once = _FITTED_TOKENS // 8 // chunks.length + 1
    found = [
        _nearest(_vectors(token_counts(chunks[rows], vocab_size), rarity), centres)
        for start in track(range(0, len(chunks), at_once), "Assigning chunks")
        for rows in [np.arange(start, min(start + at_once, len(chunks)))]
    ]
    return np.unique(np.concatenate(found), return_inverse=True)[1]


def token_counts(windows: Windows, vocab_size: int) -> sparse.csr_array:
    """A sparse [windows, tokens]."""
    present = windows != PAD
    ends = np.concatenate([[0], np.cumsum(present.sum(axis=1))])
    counts = sparse.csr_array((np.ones(ends[-1]), windows[present], ends), shape=(len(windows), vocab_size))
    counts.sum_duplicates()
    return counts


def _vectors(counts: sparse.csr_array, rarity: NDArray[np.float64]) -> sparse.csr_array:
    vectors = counts.copy()
    vectors.data = np.rint(np.sqrt(vectors.data) * rarity[vectors.indices])
    return _scaled(vectors, _CHUNK_NORM)


def _unit_columns(rows: sparse.csr_array) -> NDArray[np.float32]:
    return np.ascontiguousarray(_scaled(rows, _CENTRE_NORM).toarray().T)


def _scaled(rows: sparse.csr_array, norm: int) -> sparse.csr_array:
    scaled = rows.astype(np.int64)
    norms = np.sqrt(scaled.multiply(scaled).sum(axis=1))
    scaled.data = np.rint(scaled.data * norm / np.repeat(norms, np.diff(scaled.indptr))).astype(np.float32)
    return scaled


def _nearest(vectors: sparse.csr_array, centres: NDArray[np.float32]) -> Indices:
    at_once = max(1, _CELLS_AT_ONCE // centres.shape[1])
    starts = range(0, vectors.shape[0], at_once)
    return np.concatenate([(vectors[start : start + at_once] @ centres).argmax(axis=1) for start in starts])

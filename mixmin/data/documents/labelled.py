"""Texts to classify: each is one row of tokens, as the model's own tokenizer gives it."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from mixmin.config.data import Data
from mixmin.data.disk_array import DiskArray
from mixmin.data.documents import Document, read_documents
from mixmin.data.documents.tokens import in_batches, list_documents, unchanged
from mixmin.data.labels import LabelReader
from mixmin.data.records import Records, string_array
from mixmin.storage import cached, digest, read_json, write_json
from proxies.text import PAD

log = logging.getLogger("mixmin")

LOCATION = "location"
"""The attribute that records without labels get: their file and row."""

_CACHE_FORMAT = 1
# The rest of a longer text is not tokenized, since it would only be cut off.
_MOST_CHARACTERS_PER_TOKEN = 100


def read_labelled_texts(
    spec: Data,
    tokenizer: Tokenizer,
    length: int,
    cache: Path,
    *,
    labels: LabelReader | None,
    label_names: tuple[str, ...] = (),
    keep: Sequence[str] = (),
) -> Records[DiskArray]:
    """[records, length] tokens, from the start of each text. Without `label_names`, the labels that occur."""
    columns, locations = labels.columns if labels else (), []

    def note(document: Document) -> None:
        assert document.row is not None
        if labels:
            labels.add(document.row)
        else:
            locations.append(document.row.location)

    listed = list_documents(read_documents(spec, cache, keep=keep, label_columns=columns), spec, keep, note)

    def build(folder: Path) -> None:
        again = read_documents(spec, cache, label_columns=columns)
        _write(folder, unchanged(again, listed, spec), tokenizer, length)

    name = digest(_CACHE_FORMAT, tokenizer.to_str(), length, listed.contents.tolist())
    folder = cached(cache / "texts" / name, build)
    if cut := read_json(folder / "lengths.json")["cut"]:
        log.warning(
            "%s: %s of %s texts are longer than model.max_length, so only their first %s tokens are read",
            *(spec.path, f"{cut:,}", f"{len(listed):,}", length),
        )
    if labels is None:
        return replace(
            listed,
            store=DiskArray(folder),
            attributes=listed.attributes | {LOCATION: string_array(locations)},
        )
    listed = listed.doubting(*labels.doubts(label_names))
    names = label_names or labels.names_seen()
    return replace(listed, store=DiskArray(folder), labels=labels.matrix(names), label_names=names)


def _write(folder: Path, documents: Iterator[Document], tokenizer: Tokenizer, length: int) -> None:
    own = Tokenizer.from_str(tokenizer.to_str())
    own.no_padding()
    own.enable_truncation(length)
    cut = 0

    def blocks() -> Iterator[NDArray[np.int32]]:
        nonlocal cut
        for batch in filter(None, in_batches(documents)):
            rows = np.full((len(batch), length), PAD, dtype=np.int32)
            starts = [document.text[: length * _MOST_CHARACTERS_PER_TOKEN] for document in batch]
            for row, encoding in zip(rows, own.encode_batch_fast(starts), strict=True):
                row[: len(encoding)] = encoding.ids
                cut += bool(encoding.overflowing)
            yield rows

    DiskArray.write(folder, blocks())
    write_json(folder / "lengths.json", {"format": 1, "cut": cut})

"""How texts with labels are read, and how their models are built and exported."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import nn

from mixmin.config.data import Data, Private, Public
from mixmin.config.defaults import FOR_AN_ENCODER
from mixmin.config.names import local_folder
from mixmin.config.schema import Config
from mixmin.data.disk_array import DiskArray, Indices
from mixmin.data.documents import TEXT_FORMATS
from mixmin.data.documents.labelled import LOCATION, read_labelled_texts
from mixmin.data.labels import LabelReader
from mixmin.data.overlap import Overlap, token_overlaps
from mixmin.data.records import Strings, string_array
from mixmin.data.tables.readers import read_rows
from mixmin.errors import InputError
from mixmin.models.encoder_defaults import own_max_length, suited_readout, suits_adapters
from mixmin.models.encoders import (
    TextClassifier,
    export_encoder,
    initial_encoder,
    load_encoder,
    published_encoder,
)
from mixmin.models.label_words import start_from_words
from mixmin.models.predictor import linear
from mixmin.models.stored import StoredModel
from mixmin.models.zero_shot import head_from_names
from mixmin.tasks.base import ModelCard
from mixmin.tasks.modalities.text.clusters import cluster_names, find_clusters
from mixmin.tasks.supervised.interfaces import Description, Modality
from mixmin.tasks.supervised.sources import CLUSTER, Labelled
from proxies.text import PAD, Windows

_TEMPLATES = ("{}", "This is about {}.", "This is {}.", "A {} text.")
_SCALE_OF_COSINES = 20.0
"""With which sentence encoders are usually trained."""


class TextModality(Modality[TextClassifier]):
    @cached_property
    def stored(self) -> StoredModel:
        spec = self.config.model
        if folder := local_folder(spec.name):
            return StoredModel.local(folder)
        if "/" not in spec.name or ":" in spec.name:
            raise InputError(
                "model.name: to classify text, give a transformers encoder's folder or its full Hub id, such "
                f"as distilbert/distilbert-base-uncased, not {spec.name!r}"
            )
        return StoredModel.on_hub(spec.name, spec.args.get("revision"))

    def default_of(self, key: str, outputs: tuple[str, ...]) -> dict[str, object]:
        if key == "model.max_length":
            return {key: own_max_length(self.config.model, self.stored)}
        if key == "model.readout":
            return {key: suited_readout(self.config.model, self.stored, outputs)}
        if key == "finetune.method" and suits_adapters(self.config, self.stored, self.context.ranks.device):
            return {key: "lora", **FOR_AN_ENCODER}
        return {}

    def initial_model(self, outputs: tuple[str, ...]) -> TextClassifier:
        model = initial_encoder(self.config.model, self.stored, outputs)
        if self.config.model.label_words:
            start_from_words(model, self.config.model, self.stored, outputs)
        return model

    def read(
        self,
        spec: Private | Public,
        model: TextClassifier,
        cache: Path,
        labels: LabelReader,
        keep: Sequence[str],
    ) -> Labelled:
        tokenizer = model.tokenizer.backend_tokenizer
        records = read_labelled_texts(
            spec, tokenizer, model.max_length, cache, labels=labels, label_names=spec.classes, keep=keep
        )
        if isinstance(spec, Public) and (count := self.config.mixture.clusters):
            clusters = _clusters(records.store, min(count, len(records)), model, cache)
            return replace(records, attributes=records.attributes | {CLUSTER: clusters})
        return records

    @classmethod
    def read_new(
        cls, spec: Data, model: TextClassifier, cache: Path, config: Config | None, keep: Sequence[str]
    ) -> tuple[Labelled, list[str]]:
        """A table is read like the private one where it has that one's text column."""
        column = config.private.input if config else None
        if (
            config
            and column
            and any(row.has(column) for row in islice(read_rows(spec, [], cache, TEXT_FORMATS), 1))
        ):
            spec = spec.model_copy(update={"input": column, "chat": config.private.chat})
        tokenizer = model.tokenizer.backend_tokenizer
        records = read_labelled_texts(spec, tokenizer, model.max_length, cache, labels=None, keep=keep)
        return records, records.attributes[LOCATION].tolist()

    @classmethod
    def export(cls, model: TextClassifier, described: Description, folder: Path) -> Description:
        return export_encoder(model, described["task"], tuple(described["classes"]), folder)

    @classmethod
    def load(cls, folder: Path, config: Config | None) -> TextClassifier:
        return load_encoder(folder)

    def model_card(self, folder: Path) -> ModelCard:
        lines = [
            "from transformers import pipeline",
            "",
            f'classify = pipeline("text-classification", "{folder.name}", truncation=True, top_k=None)',
            'logits = classify("Your text.", function_to_apply="none")',
        ]
        return {"library_name": "transformers", "pipeline_tag": "text-classification"}, "\n".join(lines)

    @property
    def knows_words(self) -> bool:
        """A sentence encoder does."""
        return (
            self.config.model.readout == "mean"
            and (self.stored.folder / "sentence_bert_config.json").exists()
        )

    @torch.no_grad()
    def head_from_names(
        self, model: TextClassifier, classes: tuple[str, ...], *, exclusive: bool
    ) -> nn.Linear:
        def embed(texts: list[str]) -> torch.Tensor:
            features = model.features(model.tokens_of(texts).to(self.context.ranks.device)).cpu()
            return _SCALE_OF_COSINES * features / features.square().sum(dim=1, keepdim=True)

        return linear(
            head_from_names(embed, _TEMPLATES, classes, self.config.model.prompts, exclusive=exclusive)
        )

    def published(
        self, name: str, stored: StoredModel, num_outputs: int, like: TextClassifier
    ) -> TextClassifier:
        return published_encoder(stored, like.max_length)

    def overlaps(self, private: Labelled, public: Mapping[str, Labelled]) -> list[Overlap]:
        return token_overlaps(private, public, PAD)


@dataclass(frozen=True)
class _Rows:
    store: DiskArray

    @property
    def length(self) -> int:
        return self.store.shape[1]

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, rows: Indices, /) -> Windows:
        return self.store[rows].astype(np.int64)


def _clusters(store: DiskArray, count: int, model: TextClassifier, cache: Path) -> Strings:
    """The name of each record's cluster."""
    tokenizer, key = model.tokenizer.backend_tokenizer, store.folder.name
    labels, words = find_clusters(_Rows(store), count, tokenizer, cache, key)
    return string_array(cluster_names(words))[labels]

"""How images are read, and how their models are built and exported."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from mixmin.config.data import Data, Private, Public
from mixmin.config.schema import Config
from mixmin.config.sections import Augmentation, Model
from mixmin.data.images.records import Images, read_images
from mixmin.data.images.rows import IMAGE_FORMATS
from mixmin.data.images.shipped import write_preprocessing
from mixmin.data.labels import LabelReader
from mixmin.data.tables.readers import read_rows
from mixmin.errors import InputError
from mixmin.models.classifier import Classifier
from mixmin.models.dual_encoders import has_text_tower
from mixmin.models.families import (
    initial_classifier,
    load_classifier,
    locate_classifier,
    published_classifier,
    suited_readout,
)
from mixmin.models.predictor import linear
from mixmin.models.source_models import BUILT_IN
from mixmin.models.stored import StoredModel
from mixmin.tasks.base import ModelCard
from mixmin.tasks.modalities.image.augment import NUM_DRAWS, augment
from mixmin.tasks.modalities.image.card import model_card
from mixmin.tasks.modalities.image.zero_shot import names_head
from mixmin.tasks.supervised.interfaces import Description, Modality
from mixmin.training.plain import train_proxy
from proxies.network import NetworkProxy

_PROXY_WIDTH = 16


class ImageModality(Modality[Classifier]):
    proxy_kinds = ("network",)

    @cached_property
    def stored(self) -> StoredModel | None:
        return locate_classifier(self.config.model)

    def default_of(self, key: str, outputs: tuple[str, ...]) -> dict[str, object]:
        return (
            {key: suited_readout(self.config.model, self.stored, outputs)} if key == "model.readout" else {}
        )

    def initial_model(self, outputs: tuple[str, ...]) -> Classifier:
        return initial_classifier(self.config.model, self.stored, outputs)

    def read(
        self, spec: Private | Public, model: Classifier, cache: Path, labels: LabelReader, keep: Sequence[str]
    ) -> Images:
        return read_images(spec, model.form.shape, cache, labels=labels, label_names=spec.classes, keep=keep)

    @classmethod
    def read_new(
        cls, spec: Data, model: Classifier, cache: Path, config: Config | None, keep: Sequence[str]
    ) -> tuple[Images, list[str]]:
        """A table is read like the private one where it has that one's image column."""
        if config is not None and (column := config.private.input):
            first = islice(read_rows(spec, [], cache, IMAGE_FORMATS), 1)
            if column.casefold() in {name.strip().casefold() for row in first for name in row.cells}:
                spec = spec.model_copy(update={"input": column})
        records = read_images(spec, model.form.shape, cache, labels=None, keep=["file", *keep])
        return records, records.attributes["file"].tolist()

    @classmethod
    def export(cls, model: Classifier, described: Description, folder: Path) -> Description:
        write_preprocessing(folder)
        return model.export(model, tuple(described["classes"]), folder) | asdict(model.form)

    @classmethod
    def load(cls, folder: Path, config: Config | None) -> Classifier:
        return load_classifier(folder, config.model.name if config else None)

    def model_card(self, folder: Path) -> ModelCard:
        return model_card(folder)

    @property
    def knows_words(self) -> bool:
        return (
            self.config.model.readout == "embedding"
            and self.stored is not None
            and has_text_tower(self.stored)
        )

    def head_from_names(self, model: Classifier, classes: tuple[str, ...], *, exclusive: bool) -> nn.Linear:
        assert self.stored is not None
        prompts, cache = self.config.model.prompts, self.context.public_cache
        return linear(names_head(self.stored, classes, prompts, cache, exclusive=exclusive))

    def locate(self, name: str) -> StoredModel:
        if (stored := locate_classifier(Model(name=name))) is None:
            raise InputError(f"model.name: {name} has no stored weights")
        return stored

    def published(self, name: str, stored: StoredModel, num_outputs: int, like: Classifier) -> Classifier:
        return published_classifier(name, stored, num_outputs, like.form.shape[-1])

    def proxy(self, kind: str, shape: tuple[int, ...], num_labels: int) -> NetworkProxy:
        settings, ranks = self.config.proxies, self.context.ranks
        network = BUILT_IN["resnet9" if len(shape) == 3 else "resnet9_3d"]
        args = {"in_chans": shape[0], "width": _PROXY_WIDTH} | settings.args
        train = partial(train_proxy, steps=settings.steps, seed=self.config.seed, ranks=ranks)
        return NetworkProxy(network(num_labels, **args).to(ranks.device), train)

    def num_draws(self, augmentation: Augmentation) -> int:
        return NUM_DRAWS[augmentation]

    def augment(self, inputs: Tensor, draws: NDArray[np.float64]) -> Tensor:
        return augment(inputs, draws, self.context.ranks.device)

"""How arrays are read, and how their models are built and exported."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from mixmin.config.data import Data, Private, Public
from mixmin.config.names import DESCRIPTION
from mixmin.config.schema import Config
from mixmin.data.arrays import LOCATION, first_shape, read_arrays
from mixmin.data.labels import LabelReader
from mixmin.models.array_models import LINEAR, ArrayModel
from mixmin.models.stored import StoredModel
from mixmin.storage import read_json
from mixmin.tasks.base import ModelCard
from mixmin.tasks.supervised.interfaces import Description, Modality
from mixmin.tasks.supervised.source_models import load_release
from mixmin.tasks.supervised.sources import Labelled

_USE = """\
import runpy

import torch
from safetensors.torch import load_model

model = {built}.eval()
load_model(model, "{name}/model.safetensors")
# `model(inputs)` gives the logits, for inputs of the shape [records, {shape}]."""


class ArrayModality(Modality[ArrayModel]):
    @cached_property
    def stored(self) -> StoredModel | None:
        """Heads are joined on one body, so a model with a body starts as its first release among the
        sources."""
        first = next(iter(self.config.public_models.values()), None)
        return self.locate(first.model) if first and self.config.model.name != LINEAR else None

    def initial_model(self, outputs: tuple[str, ...]) -> ArrayModel:
        if self.stored:
            return load_release(ArrayModality, self.stored, self.config).requires_grad_()
        return ArrayModel(self.config.model.name, self.config.model.args, self._shape, len(outputs))

    def read(
        self, spec: Private | Public, model: ArrayModel, cache: Path, labels: LabelReader, keep: Sequence[str]
    ) -> Labelled:
        return read_arrays(spec, model.shape, cache, labels=labels, keep=keep)

    @classmethod
    def read_new(
        cls, spec: Data, model: ArrayModel, cache: Path, config: Config | None, keep: Sequence[str]
    ) -> tuple[Labelled, list[str]]:
        spec = spec.model_copy(update={"input": config.private.input if config else None})
        records = read_arrays(spec, model.shape, cache, labels=None, keep=keep)
        return records, records.attributes[LOCATION].tolist()

    @classmethod
    def export(cls, model: ArrayModel, described: Description, folder: Path) -> Description:
        return model.export(folder)

    @classmethod
    def load(cls, folder: Path, config: Config | None) -> ArrayModel:
        return ArrayModel.load(folder, config.model.name if config else None)

    def model_card(self, folder: Path) -> ModelCard:
        own = read_json(folder / DESCRIPTION)
        factory, count = own["factory"], len(own["classes"])
        if own["built_in"]:
            size = math.prod(own["shape"])
            built = f"torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear({size}, {count}))"
        elif own["in_memory"]:
            built = f"{factory}(...)"
        else:
            arguments = f"num_classes={count}, **{own['args']!r}"
            built = f'runpy.run_path("{folder.name}/model.py")["{factory}"]({arguments})'
        return {"library_name": "pytorch"}, _USE.format(
            built=built, name=folder.name, shape=", ".join(map(str, own["shape"]))
        )

    @cached_property
    def _shape(self) -> tuple[int, ...]:
        """A public set's, so that pretraining needs nothing private."""
        if spec := next(iter(self.config.public.values()), None):
            return first_shape(spec, self.context.public_cache)
        return first_shape(self.config.private, self.context.private_cache)

"""The image task, made quick for a study's many runs. Neither class changes what a run computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors.torch import load_model, save_model
from torch import nn

from mixmin.config.data import Private, Public
from mixmin.config.schema import Config
from mixmin.data.disk_array import DiskArray, Indices
from mixmin.data.images.records import Images
from mixmin.models.classifier import Classifier, InputForm
from mixmin.tasks.base import Array, Context, ModelCard
from mixmin.tasks.modalities.image.modality import ImageModality
from mixmin.tasks.objectives.classes import Classes
from mixmin.tasks.supervised.features import Encoder
from mixmin.tasks.supervised.task import SupervisedTask
from mixmin.training.ranks import Ranks
from proxies.base import Block, Inputs, Subset

Value = TypeVar("Value")

_HEAD_FILE = "head.safetensors"
# These choose how the scores are used, and have no bearing on the scores themselves.
_USE_OF_SCORES = {"method", "prior", "rule", "max_repeats"}


@dataclass
class Shared:
    """What a study's runs have in common."""

    ranks: Ranks
    public_cache: Path
    private_cache: Path
    _memory: dict[str, Any] = field(default_factory=dict)

    def once(self, *key: object, make: Callable[[], Value]) -> Value:
        if repr(key) not in self._memory:
            self._memory[repr(key)] = make()
        value: Value = self._memory[repr(key)]
        return value


def quick_task(config: Config, shared: Shared) -> ReadOnceTask:
    only_the_head = (
        (config.pretrain.method == "head" or not config.pretrain.steps)
        and config.finetune.method in (None, "head")
        and config.finetune.augmentation == "none"
        and not config.finetune.refit_share
    )
    task = ReadOnceTask(config, shared)
    if only_the_head and config.model.pretrained and task.original.has_linear_head:
        return FrozenTask(config, shared)
    return task


class ReadOnceTask(SupervisedTask[Classifier]):
    """Reads each table, and scores each private record, once for all runs. Proxies always have the seed 0."""

    def __init__(self, config: Config, shared: Shared) -> None:
        context = Context(config, shared.ranks, shared.public_cache, shared.private_cache)
        super().__init__(context, ImageModality(context), Classes(config))
        self._shared = shared

    @property
    def original(self) -> Classifier:
        """The model before any training. Nothing may change it."""
        seed = None if self.config.model.pretrained else self.config.seed
        start = super().start
        return self._shared.once("model", self.config.model, self.objective.outputs, seed, make=start)

    def read(self, spec: Private, keep: Sequence[str] = ()) -> Images:
        read, table = super().read, spec.model_dump(exclude={"num_units", "test"})
        return self._shared.once(table, tuple(keep), self._reading, make=lambda: read(spec, keep))

    def score(self, records: Images) -> Array:
        def score_all() -> tuple[Indices, Array]:
            task = ReadOnceTask(config.model_copy(update={"seed": 0}), self._shared)
            everything = task.read(config.private)
            return everything.rows, SupervisedTask.score(task, everything)

        config = self.config
        table = config.private.model_dump(exclude={"unit", "num_units", "test"})
        key = table, config.public, config.model, config.proxies, config.task
        rows, scores = self._shared.once(
            key, config.mixture.model_dump(exclude=_USE_OF_SCORES), make=score_all
        )
        return scores[np.searchsorted(rows, records.rows)]

    @cached_property
    def _untrained(self) -> Classifier:
        return self.original

    def _read_public(self, spec: Public) -> Images:
        read = super()._read_public
        return self._shared.once(spec, self._reading, make=lambda: read(spec))

    @property
    def _reading(self) -> tuple[object, ...]:
        return self.objective.outputs, self.objective.exclusive, self._untrained.form.shape


class FrozenTask(ReadOnceTask):
    """For runs that never change the body: each record is its features, and the model is its head.

    A run then neither builds, hashes nor saves the body, which is nearly all of its time.
    """

    def read(self, spec: Private, keep: Sequence[str] = ()) -> Images:
        return self._encoded(super().read(spec, keep), self.context.private_cache)

    def features(self, encoder: Encoder, records: Images) -> Inputs:
        return Subset(records.store, records.rows)

    def start(self) -> Classifier:
        head = self.original.head
        assert isinstance(head, nn.Linear)
        copy = nn.Linear(head.in_features, head.out_features, head.bias is not None)
        copy.load_state_dict(head.state_dict())
        unscaled = InputForm.of((head.in_features,), mean=(0.0,), std=(1 / 255,))
        return Classifier(copy, unscaled, lambda *_: {}).to(self.ranks.device)

    def save(self, model: Classifier, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        save_model(model.network, str(folder / _HEAD_FILE))

    def load(self, folder: Path) -> Classifier:
        model = self.start()
        load_model(model.network, folder / _HEAD_FILE)
        return model

    def model_card(self, folder: Path) -> ModelCard:
        return {}, f"# {_HEAD_FILE} is a head for the frozen body"

    def _read_public(self, spec: Public) -> Images:
        return self._encoded(super()._read_public(spec), self.context.public_cache)

    def _encoded(self, records: Images, cache: Path) -> Images:
        def encode() -> DiskArray:
            features = self._untrained_encoder.cached(records, cache, whole_store=True)
            assert isinstance(features, Subset)
            assert isinstance(features.inputs, DiskArray)
            return _InMemory(features.inputs.folder)

        return replace(records, store=self._shared.once(self.config.model, records.store.folder, make=encode))


class _InMemory(DiskArray):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._rows = super().__getitem__(np.arange(len(self)))

    def __getitem__(self, rows: Indices) -> Block:
        return self._rows[rows]

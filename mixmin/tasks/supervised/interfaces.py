"""What a new modality, or a new objective, must provide."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from mixmin.config.data import Data, Private, Public
from mixmin.config.names import local_folder
from mixmin.config.schema import Config
from mixmin.config.sections import Augmentation
from mixmin.data.labels import LabelReader, Labels
from mixmin.data.overlap import Overlap, record_overlaps
from mixmin.errors import InputError
from mixmin.evaluation.measure import Measure
from mixmin.models.predictor import Predictor
from mixmin.models.stored import StoredModel
from mixmin.models.table_release import activate
from mixmin.privacy.clipping import Loss
from mixmin.tasks.base import Array, Context, ModelCard
from mixmin.tasks.supervised.mixture import MixtureTargets, Targets
from mixmin.tasks.supervised.sources import Labelled, LabelSources
from mixmin.training.jobs import BaseRates
from proxies.base import Proxy

P = TypeVar("P", bound=Predictor)
Description = Mapping[str, Any]
"""What an export's mixmin.json holds."""


class Modality(ABC, Generic[P]):
    """A record's input is one array of a fixed shape, and a model maps a batch of them to outputs."""

    proxy_kinds: ClassVar[tuple[str, ...]] = ()
    """Proxies that read the inputs themselves. The first is the default unless the model is pretrained."""

    def __init__(self, context: Context) -> None:
        self.context, self.config = context, context.config

    @cached_property
    def stored(self) -> StoredModel | None:
        """The files of the starting model, if it has any."""
        return None

    def default_of(self, key: str, outputs: tuple[str, ...]) -> dict[str, object]:
        """A key that was left out, with the value that suits the model's files, if they bear on it."""
        return {}

    @abstractmethod
    def initial_model(self, outputs: tuple[str, ...]) -> P:
        """A new model with these outputs, on the CPU. The caller has seeded torch."""

    @abstractmethod
    def read(
        self, spec: Private | Public, model: P, cache: Path, labels: LabelReader, keep: Sequence[str]
    ) -> Labelled:
        """Records in the form that `model` takes. Each must be read by itself, whatever the others hold."""

    @classmethod
    def read_new(
        cls, spec: Data, model: P, cache: Path, config: Config | None, keep: Sequence[str]
    ) -> tuple[Labelled, list[str]]:
        """Records without labels, for `predict`, and what to call each in its output."""
        raise NotImplementedError

    @classmethod
    @abstractmethod
    def export(cls, model: P, described: Description, folder: Path) -> Description:
        """Write the model whose `task` and `classes` are `described`, and return what `load` needs from
        mixmin.json, with its `modality`."""

    @classmethod
    @abstractmethod
    def load(cls, folder: Path, config: Config | None) -> P: ...

    @abstractmethod
    def model_card(self, folder: Path) -> ModelCard: ...

    @property
    def knows_words(self) -> bool:
        return False

    def head_from_names(self, model: P, classes: tuple[str, ...], *, exclusive: bool) -> nn.Linear:
        """On the features of the initial model, if that `knows_words`."""
        raise NotImplementedError

    def locate(self, name: str) -> StoredModel:
        """The files of a model that is a source."""
        folder = local_folder(name)
        return (
            StoredModel.local(folder or Path(name)) if folder or "/" not in name else StoredModel.on_hub(name)
        )

    def published(self, name: str, stored: StoredModel, num_outputs: int, like: P) -> P:
        """A classifier that is no release of ours, with its own head, for inputs like those of `like`."""
        raise InputError(f"model.name: {name} is no release of mixmin's")

    @classmethod
    def host_of(cls, models: Sequence[P]) -> P:
        """A model into which these can be joined, if any can."""
        return copy.deepcopy(models[0])

    def proxy(self, kind: str, shape: tuple[int, ...], num_labels: int) -> Proxy:
        """An unfitted proxy of one of `proxy_kinds`, for inputs of this shape."""
        raise NotImplementedError

    @property
    def encoding(self) -> str | None:
        """A digest of what the public sets have settled about how inputs are encoded."""
        return None

    def num_draws(self, augmentation: Augmentation) -> int:
        """How many uniform numbers `augment` takes for a record."""
        return 0

    def augment(self, inputs: Tensor, draws: NDArray[np.float64]) -> Tensor:
        return inputs

    def overlaps(self, private: Labelled, public: Mapping[str, Labelled]) -> list[Overlap]:
        return record_overlaps(private, public)


class Objective(ABC):
    """Labels are [records, outputs]. A public set may have other labels, which stand in for the outputs."""

    DESCRIBED: ClassVar[tuple[str, ...]] = ("task", "classes")
    """The keys of its `description`."""
    LEARNED: ClassVar[tuple[str, ...]] = ()
    """Those of them that finetuning changes."""

    outputs: tuple[str, ...]
    exclusive: bool = False
    """Whether a record has exactly one of the outputs."""
    measure: Measure
    stiffening: float = 1.0
    """How much more curved the loss may be at a good model than at a constant one."""
    base_rates: BaseRates | None = None
    """Where a new head's bias starts. Left out, it is learned with the weights."""

    def __init__(self, config: Config, public_labels: Callable[[], list[Labels]] = list) -> None:
        """`public_labels` gives each public set's, which it reads with this object's `reader`."""
        self.config, self.public_labels = config, public_labels

    @abstractmethod
    def reader(self, spec: Private | Public) -> LabelReader: ...

    @abstractmethod
    def targets(self, labels: Labels) -> Targets:
        """What the loss reads. The loss must be linear in them, so that a mixture can average them."""

    @abstractmethod
    def pretraining_loss(self, mixture: MixtureTargets) -> Loss: ...

    @abstractmethod
    def finetuning_loss(self, mixture: MixtureTargets | None) -> Loss:
        """Convex in the outputs, with derivatives of about 1 at most. There may be no public sets."""

    @abstractmethod
    def made_up_labels(self, count: int) -> Labels:
        """Varied ones, for checks where there are no public sets."""

    @abstractmethod
    def initial_bias(self, mixture: MixtureTargets) -> Array:
        """The best constant outputs on the public mixture."""

    @staticmethod
    @abstractmethod
    def rescaling(source: Description, ours: Description, num_labels: int) -> tuple[Array, Array]:
        """The matrix and the shift that put a source's outputs, all of them, on the scale of ours."""

    def as_proxy(self, outputs: Tensor, source: Description) -> Array:
        """What a proxy would predict, from a source's outputs."""
        return self.activate(outputs, source)

    @abstractmethod
    def soft_targets(self, outputs: Tensor) -> Targets:
        """Those for which these outputs are the best."""

    def proxy_labels(self, labels: Labels) -> Labels:
        """The yes-or-no labels that a domain's proxy learns."""
        return labels

    @abstractmethod
    def log_likelihoods(self, public: LabelSources, predictions: list[Array], labels: Labels) -> Array:
        """[records, outputs, sources], from what each domain's calibrated proxy predicts."""

    @abstractmethod
    def validation_losses(self, predictions: Array, labels: Labels) -> Array:
        """[records, 2], as `BaseTask.losses` gives them."""

    @abstractmethod
    def held_out_labels(self, name: str, records: Labelled, held: Labelled) -> Labels:
        """Labels for `held`, which were taken from the public set `name` to rehearse on."""

    @property
    def from_public(self) -> Description:
        """The entries of an export's description that follow from the public sets."""
        return {}

    @property
    def description(self) -> Description:
        return {"task": self.config.task, "classes": self.outputs, **self.from_public}

    @staticmethod
    def activate(outputs: Tensor, description: Description) -> Array:
        """From a model's outputs to predictions."""
        return activate(outputs.detach().double().numpy(), description)

    @staticmethod
    @abstractmethod
    def activation_in_words(description: Description, file: str) -> str:
        """The same, for the model card. `file` is where readers find the description."""

"""What a task hands over to be trained."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from mixmin.data.disk_array import Indices
from mixmin.data.records import Records
from mixmin.privacy.clipping import Batch, Loss
from mixmin.privacy.dp_sgd import UnitExamples
from mixmin.training.padding import Lengths


@dataclass(frozen=True, kw_only=True)
class Job:
    module: nn.Module
    """On its device, in the mode to train in. The parameters that require a gradient are trained."""
    loss: Loss
    learning_rate: float
    """An Adam step size that suits the module when there is no noise."""
    head: tuple[str, ...] = ()
    """The names of the head's parameters in `module`."""
    finish: Callable[[], object] = lambda: None
    """Writes what was trained back into the model, where `module` stands in for it."""


@dataclass(frozen=True, kw_only=True)
class Pretraining(Job):
    shares: NDArray[np.float64]
    """How often each domain is drawn from."""
    sizes: NDArray[np.int64]
    load: Callable[[Indices, Indices, NDArray[np.float64]], Batch]
    """Records by their domain and their index in it, given `num_draws` uniform numbers each for
    augmentation."""
    num_draws: int = 0
    head_speed_up: float = 1.0
    """A new head on a trained body takes steps this many times longer."""
    head_first: Callable[[], Pretraining] | None = None
    """The job of `pretrain.head_steps`."""


Ask = Callable[[Callable[[Batch], Tensor], int, float], tuple[Tensor, float]]
"""From each record's vector, its size, and a share of the steps that are left, to the vectors' noisy mean and
the noise's deviation. A batch has the model's "outputs"."""


class LossWithBaseline(ABC):
    """A loss with a few numbers of its own, which are fitted before the model and again after it."""

    baseline: Tensor
    has_shape: bool
    """Whether public data has given the baseline one."""

    @abstractmethod
    def fit_shape(self, ask: Ask) -> None: ...

    @abstractmethod
    def recalibrate(self, ask: Ask) -> Mapping[str, Any]:
        """Returns the entries of the model's description that have changed."""


@dataclass(frozen=True)
class BaseRates:
    """How a new head's bias follows from one noisy mean of the labels."""

    vectors: Callable[[Batch], Tensor]
    """[records, any], of norm about 1 at most."""
    bias: Callable[[Tensor, float], Tensor]
    """From their mean, and the deviation of the noise in it."""


@dataclass(frozen=True, kw_only=True)
class LinearHead:
    """The layer that gives a model's outputs, in which `loss` must be convex."""

    layer: nn.Linear
    loss: Loss
    sample: Callable[[], Batch]
    """Many records like the job's `public`, with their features as the inputs."""
    encode: Callable[[Tensor], Tensor] | None = None
    """From inputs to features. It is None if the job trains `layer` alone, on examples that are features."""
    is_new: bool
    """Whether nothing has trained it yet."""
    sites_differ: bool = False
    """Whether the private features may vary where the sample's do not, and call for quite another head."""
    is_zero_shot: bool = False
    """Whether it comes from names or from another task's outputs, which say nothing of the base rates."""
    precision: float = 0.0
    """Of the releases that it was joined from, as `mixture.evidence` counts it."""
    is_made_up: bool = False
    """Whether the sample is, for want of public sets."""
    is_softmax: bool
    is_regression: bool = False
    base_rates: BaseRates | None = None
    stiffening: float = 1.0
    """As `Objective.stiffening`."""
    groups: Tensor | None = None
    """As `Predictor.feature_groups`."""
    learned: dict[str, Any] = field(default_factory=dict)
    """The model's own `learned`."""

    @property
    def has_bias(self) -> bool:
        return self.layer.bias is not None

    @property
    def is_far(self) -> bool:
        """From the best head for the private records, as far as is known beforehand."""
        return self.is_new or self.is_zero_shot or self.sites_differ


@dataclass(frozen=True, kw_only=True)
class Finetuning(Job):
    examples: Callable[[Records[Any]], UnitExamples]
    public: Batch
    """Public records in the form of private ones, on which the model is checked and its step size found."""
    is_made_up: bool = False
    """Whether those records are made up, for want of public sets."""
    has_new_body: bool = False
    """Whether all that is below the head has yet to learn anything."""
    linear_head: LinearHead | None = None
    """It is fitted before anything else moves."""
    lengths: Lengths | None = None
    """Where the module's inputs end in padding, which it ignores."""
    fits_records: bool = False
    """Whether units may have several records, each of which should count alike. Otherwise each unit does."""
    max_examples: int | None = None
    """The default of `finetune.max_records_per_unit`."""

    @property
    def is_head_alone(self) -> bool:
        return self.linear_head is not None and self.linear_head.encode is None

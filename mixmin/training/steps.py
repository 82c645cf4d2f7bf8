"""The steps of one mechanism, shared out among the phases of finetuning."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mixmin.config.schema import Config
from mixmin.privacy.accounting import epsilon_spent
from mixmin.privacy.budget import Budget
from mixmin.privacy.clipping import Batch, Clipper, Loss
from mixmin.privacy.dp_sgd import Rows, UnitExamples, noisy_gradients
from mixmin.privacy.mechanism import GaussianMechanism, Observer
from mixmin.progress import Status
from mixmin.training.checkpoint import Checkpoint
from mixmin.training.loop import Schedule, train, trained_parameters
from mixmin.training.ranks import Ranks
from mixmin.training.unit_sizes import Weighing

VECTORS_AT_ONCE = 4096

_FEWEST_TO_SHARE = 16
_WEIGHT = "weight_of_unit"


@dataclass(frozen=True, kw_only=True)
class Phase:
    """What the units' gradients are taken of, for some steps."""

    module: nn.Module
    loss: Loss
    examples: UnitExamples
    physical_batch_size: int = VECTORS_AT_ONCE
    head: tuple[str, ...] = ()
    head_share: float | None = None
    autocast: bool = False


@dataclass(frozen=True)
class Audit:
    """How an audit takes part in finetuning."""

    observer: Observer | None = None
    plant: Callable[[Phase], Phase] = lambda phase: phase
    """Adds canaries. Parameters of their own come after the module's."""


@dataclass
class _Taken:
    count: int = 0


@dataclass(kw_only=True)
class PrivateSteps:
    """Hands out the steps of the budget's mechanism `name`, in order and each once.

    Guarantee: that of the mechanism, for all that this returns or trains, provided that `expected_units` is
    public. The accountant lets each step ask for any vector of a unit, chosen in the light of earlier steps.
    So a step that measures the features costs what a step of training does, and reads the same units.
    A unit's weight follows from its own size and earlier steps, and comes before the clipping.
    """

    budget: Budget
    name: str
    expected_units: float
    config: Config
    ranks: Ranks
    max_examples: int | None = None
    audit: Audit
    numbers: range
    """Of the steps to hand out."""
    weighing: Weighing = field(default_factory=Weighing)
    weighing_of_residuals: Weighing = field(default_factory=Weighing)
    _taken: _Taken = field(default_factory=_Taken)

    @property
    def of_residuals(self) -> PrivateSteps:
        """The very same steps, for vectors that are no longer than a record's label or residual."""
        return replace(self, weighing=self.weighing_of_residuals)

    @property
    def mechanism(self) -> GaussianMechanism:
        return self.budget.mechanism(self.name)

    @property
    def left(self) -> int:
        return len(self.numbers) - self._taken.count

    def share(self, share: float) -> int:
        """So many of all steps, and at least one. A very short run spares none."""
        steps = len(self.numbers)
        return max(1, round(share * steps)) if steps >= _FEWEST_TO_SHARE else 0

    def part(self, count: int) -> PrivateSteps:
        """The next `count` steps, to be handed out by themselves."""
        first = self._take(count)
        return replace(self, numbers=range(first, first + count), _taken=_Taken())

    def noise(self, count: int) -> float:
        """The noise's deviation in the mean of `count` steps, for a clip norm of 1.

        Over all steps it is about 1 / (units × μ).
        """
        batch_size = self.mechanism.sample_rate * self._total_weight
        return self.mechanism.noise_multiplier / batch_size / math.sqrt(count)

    def train(self, phase: Phase, schedule: Schedule, checkpoint: Checkpoint | None = None) -> None:
        """Train the phase's module in place, with the next `schedule.steps` steps."""
        first = self._take(schedule.steps)
        status = spending(self.mechanism, self.config.privacy.delta)
        train(
            phase.module,
            lambda done: self._gradients(phase, first + done),
            schedule,
            title="Finetuning",
            status=lambda done: status(first + done),
            checkpoint=checkpoint,
        )

    def gradient(self, phase: Phase, count: int) -> Tensor:
        """The mean of the next `count` steps' flat gradients, on the CPU. The module stays as it is."""
        gradients = islice(self._gradients(phase, self._take(count)), count)
        return sum(gradients, torch.zeros(())).cpu() / count

    def mean(
        self,
        examples: UnitExamples,
        vectors: Callable[[Batch], Tensor],
        size: int,
        count: int,
        at_once: int = VECTORS_AT_ONCE,
    ) -> Tensor:
        """The weighted mean of [records, size] vectors, with `noise(count)`. Norms above 1 are clipped."""
        phase = Phase(
            module=self.zeros(1, size),
            loss=lambda linear, batch: linear(batch["inputs"])[:, 0],
            examples=mapped(examples, lambda batch: {"inputs": vectors(batch)}),
            physical_batch_size=at_once,
        )
        return self._statistic(phase, count)

    def second_moment(
        self, examples: UnitExamples, vectors: Callable[[Batch], Tensor], size: int, count: int
    ) -> Tensor:
        """The same for each vector's outer product with itself."""
        phase = Phase(
            module=self.zeros(size, size),
            loss=lambda linear, batch: (linear(batch["inputs"]) * batch["inputs"]).sum(dim=1),
            examples=mapped(examples, lambda batch: {"inputs": vectors(batch)}),
        )
        return self._statistic(phase, count).view(size, size)

    def zeros(self, outputs: int, inputs: int) -> nn.Linear:
        """A linear map on this rank's device."""
        linear = nn.Linear(inputs, outputs, bias=False, device="meta")
        linear.weight = nn.Parameter(torch.zeros(outputs, inputs, device=self.ranks.device))
        return linear

    @property
    def _total_weight(self) -> float:
        return self.expected_units * self.weighing.mean_size / self.weighing.divisor

    def _statistic(self, phase: Phase, count: int) -> Tensor:
        """A statistic is the gradient of a linear form, so it is sampled, clipped and noised as any other."""
        clip_norm = self.config.finetune.clip_norm
        scaled = replace(phase, loss=lambda linear, batch: clip_norm * phase.loss(linear, batch))
        return self.gradient(scaled, count) / clip_norm

    def _take(self, count: int) -> int:
        if not 0 < count <= self.left:
            raise ValueError(f"{count} steps were asked for, and {self.left} are left")
        self._taken.count += count
        return self.numbers[self._taken.count - count]

    def _gradients(self, phase: Phase, first: int) -> Iterator[Tensor]:
        size = sum(parameter.numel() for parameter in trained_parameters(phase.module).values())
        audit, settings = self.audit, self.config.finetune
        phase = audit.plant(_weighed(phase, self.weighing))
        clipper = Clipper(
            phase.module,
            phase.loss,
            clip_norm=settings.clip_norm if self.config.privacy.epsilon < math.inf else math.inf,
            physical_batch_size=phase.physical_batch_size,
            head=phase.head,
            head_share=phase.head_share,
            autocast=phase.autocast,
        )
        gradients = noisy_gradients(
            self.budget,
            self.name,
            phase.examples,
            clipper,
            self._total_weight,
            self.ranks,
            steps_taken=first,
            max_examples=self.max_examples,
            augmentations=settings.augmentations,
            observer=audit.observer,
        )
        return (gradient[:size] for gradient in gradients)


def _weighed(phase: Phase, weighing: Weighing) -> Phase:
    """A unit's size counts the records that a step does not draw, for which the drawn ones stand."""
    if weighing == Weighing():
        return phase
    examples = phase.examples
    weights = torch.from_numpy(examples.sizes).float().clamp(max=weighing.cap) / weighing.divisor

    def load(rows: Rows, draws: NDArray[np.float64]) -> Batch:
        return examples.load(rows, draws) | {_WEIGHT: weights[examples.owners[rows]]}

    def loss(module: nn.Module, batch: Batch) -> Tensor:
        return batch[_WEIGHT] * phase.loss(module, {name: batch[name] for name in batch if name != _WEIGHT})

    return replace(phase, loss=loss, examples=replace(examples, load=load))


def mapped(examples: UnitExamples, function: Callable[[Batch], Batch]) -> UnitExamples:
    """`function` must compute each record by itself."""
    return replace(examples, load=lambda rows, draws: function(examples.load(rows, draws)))


def spending(mechanism: GaussianMechanism, delta: float) -> Status:
    """Progress as steps and ε, never the private loss. Between the ends, ε is interpolated for show."""
    whole = epsilon_spent([mechanism], delta)
    if whole == math.inf:
        return lambda done: f"step {done}/{mechanism.steps}, NOT PRIVATE"
    return lambda done: f"step {done}/{mechanism.steps}, ε ≈ {whole * math.sqrt(done / mechanism.steps):.2f}"

"""The steps of one mechanism, shared out among the phases of finetuning."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mixmin.config.schema import Config
from mixmin.privacy.accounting import epsilon_spent
from mixmin.privacy.budget import Budget
from mixmin.privacy.clipping import Batch, Clipper, Loss
from mixmin.privacy.clipping.model_loss import select
from mixmin.privacy.clipping.outer import LEFT, RIGHT, OuterClipper
from mixmin.privacy.dp_sgd import Rows, UnitExamples, noisy_gradients
from mixmin.privacy.mechanism import GaussianMechanism, Observer
from mixmin.progress import Status, log
from mixmin.training.checkpoint import Checkpoint
from mixmin.training.loop import Schedule, train, trained_parameters
from mixmin.training.ranks import Ranks
from mixmin.training.unit_sizes import Weighing

Factors = Callable[[Batch], tuple[Tensor, Tensor]]
"""Two matrices with a row for each record, each from that record alone."""

_WEIGHT = "weight_of_unit"


@dataclass(frozen=True)
class Gradient:
    """A step sums the units' gradients of `loss`."""

    examples: UnitExamples
    module: nn.Module
    loss: Loss
    head: tuple[str, ...] = ()


@dataclass(frozen=True)
class Outer:
    """A step sums the units' outer products. The examples are those of `OuterClipper`."""

    examples: UnitExamples
    shape: tuple[int, int]


@dataclass(frozen=True)
class Audit:
    """How an audit takes part in finetuning."""

    observer: Observer | None = None
    plant: Callable[[Gradient | Outer], Gradient | Outer] = lambda summand: summand
    """Adds canaries, whose parameters, rows and columns come last."""


@dataclass(frozen=True, kw_only=True)
class PrivateSteps:
    """Spends the steps of the budget's mechanism `name`, each once.

    Guarantee: that of the mechanism, for all that this returns or trains, provided that `expected_units` is
    public. The accountant lets each step ask for any vector of a unit, chosen in the light of earlier steps.
    So a step that measures the features costs what a step of training does, and reads the same units.
    A unit's weight follows from its own size and earlier steps, and comes before the clipping.
    """

    budget: Budget
    name: str
    examples: UnitExamples
    expected_units: float
    config: Config
    ranks: Ranks
    unspent: list[int]
    """The numbers of the steps, which follow each other."""
    total: int
    """What shares are shares of."""
    max_examples: int | None = None
    audit: Audit = field(default_factory=Audit)
    weighing: Weighing = field(default_factory=Weighing)
    weighing_of_residuals: Weighing = field(default_factory=Weighing)

    def __len__(self) -> int:
        return len(self.unspent)

    @property
    def of_residuals(self) -> PrivateSteps:
        """The very same steps, for vectors that are no longer than a record's label or residual."""
        return replace(self, weighing=self.weighing_of_residuals)

    @property
    def mechanism(self) -> GaussianMechanism:
        return self.budget.mechanism(self.name)

    def count(self, share: float) -> int:
        """So many of all steps. The shorter a run, the fewer phases get any, and one step is always kept."""
        return max(0, min(round(share * self.total + 0.25), len(self) - 1))

    def part(self, share: float, *, last: bool = False) -> PrivateSteps:
        """The next steps, or the `last`, to be spent by themselves. There may be none."""
        count = self.count(share)
        taken = slice(len(self) - count, None) if last else slice(count)
        numbers, self.unspent[taken] = self.unspent[taken], []
        return replace(self, unspent=numbers, total=count)

    def noise(self, count: int | None = None) -> float:
        """The noise's deviation in the mean of `count` steps, by default all, for a clip norm of 1."""
        batch_size = self.mechanism.sample_rate * self._total_weight
        return self.mechanism.noise_multiplier / batch_size / math.sqrt(count or len(self))

    def outer(self, factors: Factors, shape: tuple[int, int], records: Batch | None = None) -> Outer:
        """Of `records`, which has a row for each example, or else of the examples themselves."""

        # A full batch asks for the same rows at every step.
        chosen = lru_cache(1)(lambda rows: _rows_of(records or {}, np.frombuffer(rows, np.int64).copy()))

        def load(rows: Rows, draws: NDArray[np.float64]) -> Batch:
            if records:
                return dict(zip((LEFT, RIGHT), factors(chosen(rows.astype(np.int64).tobytes())), strict=True))
            size = self.config.compute.physical_batch_size
            parts = (slice(start, start + size) for start in range(0, len(rows), size))
            lefts, rights = zip(
                *(factors(self.examples.load(rows[one], draws[one])) for one in parts), strict=True
            )
            return {LEFT: torch.cat(lefts), RIGHT: torch.cat(rights)}

        examples = replace(self.examples, num_draws=0, groups=None) if records else self.examples
        return Outer(replace(examples, load=load), shape)

    def mean_outer(self, factors: Factors, shape: tuple[int, int], records: Batch | None = None) -> Tensor:
        """Spend all steps on the weighted mean of outer products, with `noise()`. Norms above 1 are
        clipped."""
        clip_norm, count = self.config.finetune.clip_norm, len(self)

        def scaled(batch: Batch) -> tuple[Tensor, Tensor]:
            left, right = factors(batch)
            return clip_norm * left, right

        sums = islice(self._sums(self.outer(scaled, shape, records), first := self._take_all()), count)
        mean = sum(sums, torch.zeros(())).view(shape) / count / clip_norm
        # Training's progress stops short of these last steps.
        if first + count == self.mechanism.steps and log.isEnabledFor(logging.INFO):
            log.info("Calibrating: %s", spending(self.mechanism, self.config.privacy.delta)(first + count))
        return mean

    def mean(self, vectors: Callable[[Batch], Tensor], size: int, records: Batch | None = None) -> Tensor:
        """The same for [records, size] vectors."""
        return self.mean_outer(
            lambda batch: (torch.ones(len(own := vectors(batch)), 1), own), (1, size), records
        )[0]

    def train(
        self,
        module: nn.Module,
        gradient: Gradient | Outer,
        schedule: Schedule,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """Spend all steps on training `module` in place."""
        count, first = len(self), self._take_all()
        status = spending(self.mechanism, self.config.privacy.delta)
        train(
            module,
            lambda done: islice(self._sums(gradient, first + done), count - done),
            schedule,
            title="Finetuning",
            status=lambda done: status(first + done),
            checkpoint=checkpoint,
        )

    @property
    def _total_weight(self) -> float:
        return self.expected_units * self.weighing.mean_size / self.weighing.divisor

    def _take_all(self) -> int:
        if not self.unspent:
            raise ValueError("these steps have been spent")
        first, self.unspent[:] = self.unspent[0], []
        return first

    def _sums(self, summand: Gradient | Outer, first: int) -> Iterator[Tensor]:
        settings, planted = self.config.finetune, self.audit.plant(_weighed(summand, self.weighing))
        clip_norm = settings.clip_norm if self.config.privacy.epsilon < math.inf else math.inf
        clipper: Clipper | OuterClipper
        if isinstance(planted, Outer):
            clipper = OuterClipper(planted.shape, clip_norm)
        else:
            clipper = Clipper(
                planted.module,
                planted.loss,
                clip_norm=clip_norm,
                physical_batch_size=self.config.compute.physical_batch_size,
                head=planted.head,
                head_share=settings.head_clip_share,
                autocast=self.ranks.autocast,
            )
        sums = noisy_gradients(
            self.budget,
            self.name,
            planted.examples,
            clipper,
            self._total_weight,
            self.ranks,
            steps_taken=first,
            max_examples=self.max_examples,
            augmentations=settings.augmentations,
            observer=self.audit.observer,
        )
        if isinstance(summand, Gradient):
            size = sum(parameter.numel() for parameter in trained_parameters(summand.module).values())
            return (one[:size] for one in sums)
        assert isinstance(planted, Outer)
        return (one.view(planted.shape)[: summand.shape[0], : summand.shape[1]].flatten() for one in sums)


def _rows_of(records: Batch, rows: Rows) -> Batch:
    """A full batch needs no copy."""
    is_a_run = len(rows) and (np.diff(rows) == 1).all()
    return select(records, slice(rows[0], rows[-1] + 1) if is_a_run else torch.from_numpy(rows))


def _weighed(summand: Gradient | Outer, weighing: Weighing) -> Gradient | Outer:
    """A unit's size counts the records that a step does not draw, for which the drawn ones stand."""
    if weighing == Weighing():
        return summand
    examples = summand.examples
    weights = torch.from_numpy(examples.sizes).float().clamp(max=weighing.cap) / weighing.divisor

    def load(rows: Rows, draws: NDArray[np.float64]) -> Batch:
        batch, own = examples.load(rows, draws), weights[examples.owners[rows]]
        return batch | ({LEFT: own[:, None] * batch[LEFT]} if isinstance(summand, Outer) else {_WEIGHT: own})

    if isinstance(summand, Outer):
        return replace(summand, examples=replace(examples, load=load))

    def loss(module: nn.Module, batch: Batch) -> Tensor:
        return batch[_WEIGHT] * summand.loss(module, {name: batch[name] for name in batch if name != _WEIGHT})

    return replace(summand, loss=loss, examples=replace(examples, load=load))


def spending(mechanism: GaussianMechanism, delta: float) -> Status:
    """Progress as steps and ε, never the private loss. Between the ends, ε is interpolated for show."""
    whole = epsilon_spent([mechanism], delta)
    if whole == math.inf:
        return lambda done: f"step {done}/{mechanism.steps}, NOT PRIVATE"
    return lambda done: f"step {done}/{mechanism.steps}, ε ≈ {whole * math.sqrt(done / mechanism.steps):.2f}"

"""DP-SGD for a linear head on features, with no setting to tune.

The steps go, in turn, to what public data does not tell of the features, to calibrating the start, to a first
gradient, to training, and to a line search. All choices follow from public values and earlier noisy sums.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from mixmin.privacy.clipping import Batch, Loss
from mixmin.privacy.dp_sgd import Rows, UnitExamples
from mixmin.training.checkpoint import Checkpoint
from mixmin.training.head_rate import Problem, limits_of, usual_spread
from mixmin.training.jobs import LinearHead
from mixmin.training.loop import Schedule
from mixmin.training.preconditioner import Limits, Preconditioner, from_sample
from mixmin.training.private_features import corrected
from mixmin.training.steps import VECTORS_AT_ONCE, Phase, PrivateSteps
from mixmin.training.stretch import (
    SHORTEST_STRETCH,
    best_level,
    best_stretch,
    loss_of_outputs,
    mean_curvatures,
    residuals,
)

# Shares of the steps.
_FOR_BASE_RATES, _FOR_THE_START, _FOR_THE_FIRST_GRADIENT, _FOR_THE_SEARCH = 0.02, 0.04, 0.1, 0.06
_FOR_THE_LEVEL = 0.04

_LARGEST_BIAS_INPUT = 0.2
_OUTLYING_NORM = 4.0
_USUAL_STRETCH_OF_NEW, _USUAL_STRETCH_OF_PRETRAINED = 1.2, 0.7
_MOST_NUMBERS_IN_MEMORY = 2**27


class HeadFit:
    """Trains a change to the head, which starts at zero, with all of `steps`. `sample` is the head's."""

    def __init__(self, head: LinearHead, loss: Loss, sample: Batch, steps: PrivateSteps) -> None:
        self._head, self._loss, self._sample = head, loss, sample
        self._steps, self._steps_of_features = steps.of_residuals, steps
        self._is_far = head.is_new or head.sites_differ
        num_classes = max(head.layer.out_features * head.is_softmax, 2)
        self._spread = usual_spread(is_new=self._is_far, num_classes=num_classes)
        self._has_bias = "bias" in dict(head.layer.named_parameters())
        self._for_the_level = steps.share(_FOR_THE_LEVEL) * (
            self._has_bias and self._steps.weighing.mean_size > 1
        )
        self._weight = head.layer.weight.detach().float().cpu()
        self._bias = head.layer.bias.detach().float().cpu() if self._has_bias else 0 * self._weight[:, 0]

    def run(
        self,
        examples: UnitExamples,
        *,
        is_made_up: bool,
        learning_rate: float | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        steps, settings, layer = self._steps, self._steps.config.finetune, self._head.layer
        examples, unmeasured = _in_memory(examples, layer.in_features), steps.left
        mapping = self._preconditioner(examples, is_made_up=is_made_up)
        if self._has_bias:
            self._calibrate_the_start(examples, mapping.centre)
        constant = min(math.sqrt(mapping.variances.max()), _LARGEST_BIAS_INPUT) * self._has_bias
        examples = _in_memory(self._prepared(examples, mapping, constant), layer.in_features)

        # A checkpoint holds no measurement, and one that was taken again could differ by rounding.
        checkpoint = checkpoint if steps.left == unmeasured else None
        change = steps.zeros(layer.out_features, layer.in_features + 1)
        leverages, usual = None, mapping.centre if is_made_up else self._sample["inputs"]
        if learning_rate:
            schedule = Schedule(steps.left, learning_rate, settings.optimizer, averaging=settings.averaging)
            steps.train(self._phase(change, examples, gain=1.0), schedule, checkpoint)
        else:
            leverages = self._descend(
                change, examples, mapping.variances, self._curvatures(usual), checkpoint
            )

        learned = change.weight.detach().cpu()
        learned = learned - learned.mean(dim=0) * self._head.is_softmax
        slopes, shift = learned[:, :-1], constant * learned[:, -1]
        if leverages is not None and steps.left:
            slopes = slopes * self._line_search(examples, slopes, shift, leverages)
            if self._for_the_level:
                shift = shift + self._level(examples, slopes, shift, usual)
        weight, bias = mapping.on_features(slopes)
        with torch.no_grad():
            layer.weight.copy_(self._weight + weight)
            if self._has_bias:
                layer.bias.copy_(self._bias + shift + bias)

    def _preconditioner(self, examples: UnitExamples, *, is_made_up: bool) -> Preconditioner:
        steps, features, centred = self._steps_of_features, self._sample["inputs"], self._has_bias
        slope = self._spread * float(self._curvatures(features).mean())
        limits = limits_of(self._steps.noise(steps.left), steps.expected_units, slope)
        if self._head.sites_differ and not is_made_up:
            limits = Limits(limits.ridge, floor=0.0)
        if is_made_up:
            start = from_sample(features, centred=False, limits=None)
            return corrected(start, steps, examples, limits, centred=centred, guess=features.mean(dim=0))
        return corrected(
            from_sample(features, centred=centred, limits=limits), steps, examples, limits, centred=centred
        )

    def _calibrate_the_start(self, examples: UnitExamples, centre: Tensor) -> None:
        """A new head takes the base rates, and a pretrained one the best temperature.

        The noisy change would otherwise be rewarded for doing the same.
        """
        steps, rates = self._steps, self._head.base_rates
        at_centre = functional.linear(centre, self._weight, self._bias)
        if self._head.is_new and rates and (count := steps.share(_FOR_BASE_RATES)):
            at_centre = rates.bias(
                steps.mean(examples, rates.vectors, len(at_centre), count), steps.noise(count)
            )
        elif not self._head.is_new and (count := steps.share(_FOR_THE_START)):

            def line(batch: Batch) -> tuple[Tensor, Tensor]:
                return at_centre, (batch["inputs"] - centre) @ self._weight.T

            stretch = best_stretch(steps, examples, self._loss, line, usual=1.0, count=count)
            self._weight = self._weight * max(stretch, SHORTEST_STRETCH)
        self._bias = at_centre - self._weight @ centre

    def _prepared(self, examples: UnitExamples, mapping: Preconditioner, constant: float) -> UnitExamples:
        """A record's weight gives its features norm 1 in the gradient, so that only its residual is clipped.

        A weight that does not depend on the label leaves the best probabilities as they are.
        """
        weighing, sizes = self._steps.weighing, examples.sizes[examples.owners]
        shares = torch.from_numpy(np.minimum(sizes, weighing.cap) / sizes / weighing.mean_size).float()

        def load(rows: Rows, draws: NDArray[np.float64]) -> Batch:
            batch = examples.load(rows, draws)
            inputs = functional.pad(mapping(batch["inputs"]), (0, 1), value=constant)
            norms = inputs.norm(dim=1).clamp(min=1e-6)
            return batch | {
                "inputs": inputs,
                "start": functional.linear(batch["inputs"], self._weight, self._bias),
                "weight": (_OUTLYING_NORM / norms).clamp(max=1) / norms,
                "share_of_unit": shares[rows],
            }

        return replace(examples, load=load)

    def _phase(self, change: nn.Linear, examples: UnitExamples, gain: float) -> Phase:
        def loss(module: nn.Module, batch: Batch) -> Tensor:
            outputs = batch["start"] + module(batch["inputs"])
            return gain * batch["weight"] * loss_of_outputs(self._loss, batch, outputs)

        return Phase(module=change, loss=loss, examples=examples)

    def _curvatures(self, features: Tensor, shift: Tensor | float = 0.0) -> Tensor:
        """At the start."""
        outputs = functional.linear(
            features.expand_as(self._sample["inputs"]), self._weight, self._bias + shift
        )
        return mean_curvatures(self._loss, self._sample, outputs)

    def _descend(
        self,
        change: nn.Linear,
        examples: UnitExamples,
        variances: Tensor,
        curvatures: Tensor,
        checkpoint: Checkpoint | None,
    ) -> Tensor:
        """The first gradient shows how far there is to go, and so sets the steps. Returns the leverages."""
        steps, settings, head = self._steps, self._steps.config.finetune, self._head
        first = steps.share(_FOR_THE_FIRST_GRADIENT)
        count = steps.left - steps.share(_FOR_THE_SEARCH) - self._for_the_level
        problem = Problem(variances, curvatures, steps.expected_units, steps.noise(1), self._spread)
        # The loss is scaled to the clip norm, which then has no bearing on the result.
        gain = problem.gain(count, is_softmax=head.is_softmax)
        phase, problem = (
            self._phase(change, examples, settings.clip_norm * gain),
            replace(problem, curvatures=curvatures * math.sqrt(gain)),
        )
        gradient = torch.zeros(change.weight.shape)
        if first:
            gradient = steps.gradient(phase, first).view(gradient.shape) / settings.clip_norm
        spread = problem.spread(gradient[:, :-1], first, steps.mechanism.sample_rate)
        lengths = problem.lengths(spread, count)
        rates, momentum = problem.rates(lengths, count, settings.averaging)
        with torch.no_grad():
            change.weight.copy_(
                -torch.minimum(lengths * first / count, problem.largest_rates)[:, None] * gradient
            )
        scale = rates.repeat_interleave(change.in_features).to(change.weight.device)
        schedule = Schedule(
            count - first,
            1 / settings.clip_norm,
            "sgd",
            averaging=settings.averaging,
            momentum=momentum,
            scale=scale,
        )
        steps.train(phase, schedule, checkpoint)
        return problem.leverages(lengths)

    def _line_search(self, examples: UnitExamples, slopes: Tensor, shift: Tensor, leverages: Tensor) -> float:
        """It calibrates, and at 0 it keeps the start.

        A record is judged as if it had been left out of training: its own pull is taken off its outputs.
        """

        def line(batch: Batch) -> tuple[Tensor, Tensor]:
            start, change = batch["start"] + shift, batch["inputs"][:, :-1] @ slopes.T
            influence = batch["share_of_unit"] * batch["weight"] * batch["inputs"].square().sum(dim=1)
            pull = residuals(self._loss, batch, start + change).renorm(2, 0, 1.0)
            return start, change + influence[:, None] * leverages * pull

        usual = _USUAL_STRETCH_OF_NEW if self._is_far else _USUAL_STRETCH_OF_PRETRAINED
        count = self._steps.left - self._for_the_level
        return best_stretch(self._steps, examples, self._loss, line, usual=usual, count=count)

    def _level(self, examples: UnitExamples, slopes: Tensor, shift: Tensor, usual: Tensor) -> Tensor:
        def outputs(batch: Batch) -> Tensor:
            return batch["start"] + shift + batch["inputs"][:, :-1] @ slopes.T

        # The larger curvature gives the shorter step.
        curvatures = self._curvatures(usual).maximum(self._curvatures(usual, shift))
        return best_level(self._steps, examples, self._loss, outputs, curvatures)


def _in_memory(examples: UnitExamples, num_features: int) -> UnitExamples:
    """The same examples, read once, unless they are too many."""
    total = len(examples.owners)
    if not 0 < total * num_features <= _MOST_NUMBERS_IN_MEMORY:
        return examples
    held: Batch = {}
    for rows, batch in examples.in_blocks(VECTORS_AT_ONCE):
        for name, values in batch.items():
            if name not in held:
                held[name] = values.new_empty((total, *values.shape[1:]))
            held[name][rows[0] : rows[-1] + 1] = values

    def load(rows: Rows, _: NDArray[np.float64]) -> Batch:
        return {name: values.index_select(0, torch.from_numpy(rows)) for name, values in held.items()}

    return replace(examples, load=load)

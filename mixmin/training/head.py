"""DP-SGD for a linear head on features, with no setting to tune.

The steps go, in turn, to what public data does not tell of the features, to a first gradient, to training,
and to a line search. All choices follow from public values and from the noisy sums of earlier steps.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mixmin.privacy.clipping import Batch, Loss
from mixmin.privacy.dp_sgd import Rows, UnitExamples
from mixmin.training import preconditioner
from mixmin.training.checkpoint import Checkpoint
from mixmin.training.head_rate import Problem
from mixmin.training.jobs import LinearHead
from mixmin.training.loop import Schedule
from mixmin.training.steps import VECTORS_AT_ONCE, Phase, PrivateSteps

# Shares of the steps.
_FOR_BASE_RATES, _FOR_THE_FIRST_GRADIENT, _FOR_THE_SEARCH = 0.02, 0.1, 0.06

_RIDGE_TIMES_SIGNAL = 50.0
_SIGNAL_PER_ROOT_UNIT = 50.0
_LARGEST_BIAS_INPUT = 0.3
_OUTLYING_NORM = 4.0
_LONGEST_STRETCH, _STRETCHES_TRIED = 4.0, 6
_MOST_NUMBERS_IN_MEMORY = 2**27
_OUTPUTS = nn.Identity()


class HeadFit:
    """Trains a change to the head, which starts at zero, with all of `steps`."""

    def __init__(
        self, head: LinearHead, loss: Loss, steps: PrivateSteps, learning_rate: float | None
    ) -> None:
        self._head, self._loss, self._steps, self._learning_rate = head, loss, steps, learning_rate
        self._has_bias = "bias" in dict(head.layer.named_parameters())
        self._weight = head.layer.weight.detach().float().cpu()
        self._bias = head.layer.bias.detach().float().cpu() if self._has_bias else 0 * self._weight[:, 0]
        # The ridge grows as units × μ falls. Even without noise, a sample says only so much.
        sampling_error = 1 / (_SIGNAL_PER_ROOT_UNIT * math.sqrt(steps.expected_units))
        self._ridge = _RIDGE_TIMES_SIGNAL * math.hypot(steps.noise(steps.left), sampling_error)

    def run(
        self, examples: UnitExamples, sample: Batch, *, is_made_up: bool, checkpoint: Checkpoint | None = None
    ) -> None:
        steps, settings, layer = self._steps, self._steps.config.finetune, self._head.layer
        examples = _in_memory(examples, layer.in_features)
        mapping = self._preconditioner(examples, sample["inputs"], is_made_up=is_made_up)
        self._start_at_the_base_rates(examples, mapping.centre)
        constant = min(math.sqrt(mapping.variances.max()), _LARGEST_BIAS_INPUT) * self._has_bias
        examples = _in_memory(self._prepared(examples, mapping, constant), layer.in_features)

        change = steps.zeros(layer.out_features, layer.in_features + 1)
        phase = Phase(module=change, loss=_LossOfChange(self._loss), examples=examples)
        if self._learning_rate:
            leverage = None
            schedule = Schedule(
                steps.left, self._learning_rate, settings.optimizer, averaging=settings.averaging
            )
        else:
            curvatures = self._curvatures(sample, mapping.centre if is_made_up else sample["inputs"])
            schedule, leverage = self._begin(phase, change, mapping.variances, curvatures)
        steps.train(phase, schedule, checkpoint)

        learned = change.weight.detach().cpu()
        slopes, shift = learned[:, :-1], constant * learned[:, -1]
        if leverage is not None and steps.left:
            slopes = slopes * self._line_search(examples, slopes, shift, leverage)
        weight, bias = mapping.on_features(slopes)
        with torch.no_grad():
            layer.weight.copy_(self._weight + weight)
            if self._has_bias:
                layer.bias.copy_(self._bias + shift + bias)

    def _preconditioner(
        self, examples: UnitExamples, features: Tensor, *, is_made_up: bool
    ) -> preconditioner.Preconditioner:
        centred, ridge = self._has_bias, self._ridge
        start = preconditioner.from_sample(
            features, centred=centred and not is_made_up, ridge=None if is_made_up else ridge
        )
        return preconditioner.corrected(
            start, self._steps, examples, is_a_guess=is_made_up, centred=centred, ridge=ridge
        )

    def _start_at_the_base_rates(self, examples: UnitExamples, centre: Tensor) -> None:
        rates, count = self._head.base_rates, self._steps.share(_FOR_BASE_RATES)
        if rates and count and self._has_bias and self._head.is_new:
            means = self._steps.mean(examples, rates.vectors, len(self._bias), count)
            self._bias = rates.bias(means, self._steps.noise(count)) - self._weight @ centre

    def _prepared(
        self, examples: UnitExamples, mapping: preconditioner.Preconditioner, constant: float
    ) -> UnitExamples:
        """A record's weight gives its features norm 1 in the gradient, so that only its residual is clipped.

        A weight that does not depend on the label leaves the best probabilities as they are.
        """
        shares = torch.from_numpy(1 / np.bincount(examples.owners)[examples.owners]).float()

        def load(rows: Rows, draws: np.ndarray) -> Batch:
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

    def _curvatures(self, sample: Batch, features: Tensor) -> Tensor:
        """The loss's mean second derivative in each output at the start, by Hutchinson's estimate."""
        features = features.expand_as(sample["inputs"])
        with torch.enable_grad():
            outputs = functional.linear(features, self._weight, self._bias).nan_to_num().requires_grad_()
            losses = self._loss(_OUTPUTS, sample | {"inputs": outputs})
            residuals = torch.autograd.grad(losses.sum(), outputs, create_graph=True)[0]
            signs = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0)).sign()
            curvatures = (torch.autograd.grad(residuals, outputs, signs)[0] * signs).mean(dim=0)
        return curvatures.clamp(min=1e-3)

    def _begin(
        self, phase: Phase, change: nn.Linear, variances: Tensor, curvatures: Tensor
    ) -> tuple[Schedule, Tensor]:
        """Take the first step, whose gradient shows how far there is to go, and plan the others."""
        steps, settings = self._steps, self._steps.config.finetune
        first = steps.share(_FOR_THE_FIRST_GRADIENT)
        count = steps.left - steps.share(_FOR_THE_SEARCH)
        # Clipping below the usual residual shortens the gradient, and the noise with it.
        shortened = min(settings.clip_norm, 1.0) if steps.config.privacy.epsilon < math.inf else 1.0
        noise = settings.clip_norm / shortened * steps.noise(1)
        problem = Problem(variances, curvatures, steps.expected_units, noise, is_new=self._head.is_new)
        gradient = torch.zeros(change.weight.shape)
        if first:
            gradient = steps.gradient(phase, first).view(gradient.shape) / shortened
        spread = problem.spread(gradient[:, :-1], first, steps.mechanism.sample_rate)
        lengths = problem.lengths(spread, count)
        rates, momentum = problem.rates(lengths, count, settings.averaging)
        first_rates = torch.minimum(lengths * first / count, problem.largest_rates)
        with torch.no_grad():
            change.weight.copy_(-first_rates[:, None] * gradient)
        schedule = Schedule(
            count - first,
            1 / shortened,
            "sgd",
            averaging=settings.averaging,
            momentum=momentum,
            scale=rates.repeat_interleave(change.in_features).to(change.weight.device),
        )
        return schedule, problem.leverages(lengths)

    def _line_search(self, examples: UnitExamples, slopes: Tensor, shift: Tensor, leverage: Tensor) -> float:
        """The multiple of `slopes` with the least loss. It calibrates, and at 0 it keeps the start.

        One query gives the loss's derivative at several multiples. A record is judged as if it had been left
        out of training, by taking its leverage times its residual off its outputs.
        """
        roots, count = torch.linspace(0, 1, _STRETCHES_TRIED), self._steps.left

        def derivatives(batch: Batch) -> Tensor:
            def residuals(change: Tensor) -> Tensor:
                return _residuals(self._loss, batch, batch["start"] + shift + change)

            change, norms = batch["inputs"][:, :-1] @ slopes.T, batch["inputs"].norm(dim=1)
            influence = batch["share_of_unit"] * batch["weight"] * norms**2
            change = change + influence[:, None] * leverage * residuals(change).renorm(2, 0, 1.0)
            along = change / change.abs().amax(dim=1, keepdim=True).clamp(min=1e-6)
            along *= (batch["weight"] * norms)[:, None] / math.sqrt(len(roots))
            slopes_at = [(residuals(one * change) * along).sum(dim=1) for one in _LONGEST_STRETCH * roots**2]
            return torch.stack(slopes_at, dim=1)

        measured = self._steps.mean(examples, derivatives, len(roots), count)
        fine = np.linspace(0, 1, 201)
        smooth = np.polyval(np.polyfit(roots.numpy(), measured.numpy(), 3), fine)
        return _LONGEST_STRETCH * float(fine[np.argmin(np.cumsum(smooth * fine))]) ** 2


@dataclass(frozen=True)
class _LossOfChange:
    loss: Loss

    def __call__(self, change: nn.Module, batch: Batch) -> Tensor:
        outputs = batch["start"] + change(batch["inputs"])
        return batch["weight"] * self.loss(_OUTPUTS, batch | {"inputs": outputs})


def _residuals(loss: Loss, batch: Batch, outputs: Tensor) -> Tensor:
    with torch.enable_grad():
        outputs = outputs.detach().requires_grad_()
        return torch.autograd.grad(loss(_OUTPUTS, batch | {"inputs": outputs}).sum(), outputs)[0]


def _in_memory(examples: UnitExamples, num_features: int) -> UnitExamples:
    """The same examples, read once, unless they are too many."""
    total = len(examples.owners)
    if not 0 < total * num_features <= _MOST_NUMBERS_IN_MEMORY:
        return examples
    held: Batch = {}
    for start in range(0, total, VECTORS_AT_ONCE):
        rows = np.arange(start, min(start + VECTORS_AT_ONCE, total))
        for name, values in examples.load(rows, np.empty((len(rows), 0))).items():
            if name not in held:
                held[name] = values.new_empty((total, *values.shape[1:]))
            held[name][start : start + len(rows)] = values

    def load(rows: Rows, _: np.ndarray) -> Batch:
        return {name: values.index_select(0, torch.from_numpy(rows)) for name, values in held.items()}

    return replace(examples, load=load)

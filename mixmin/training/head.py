"""DP gradient descent for a linear head on features, with no setting to tune.

All choices follow from public values and earlier noisy sums. `python -m experiments ablation` measures what
each phase is worth.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mixmin.config.sections import Finetune
from mixmin.mixture.evidence import contribution
from mixmin.privacy.clipping import Batch
from mixmin.training.head_rate import Problem, ridge_of, usual_spread
from mixmin.training.jobs import Ask, LinearHead
from mixmin.training.line_search import LEAST_SCALE, best_level, best_scale, mean_curvatures, residuals
from mixmin.training.loop import Schedule
from mixmin.training.private_scaling import corrected
from mixmin.training.scaling import Scaling, from_sample
from mixmin.training.screening import Screening
from mixmin.training.steps import Factors, PrivateSteps

# Shares of the steps.
_FOR_BASE_RATES, _FOR_THE_TEMPERATURE, _FOR_A_FIRST_GRADIENT, _FOR_THE_SEARCH = 0.02, 0.04, 0.1, 0.06
_MOST_FIRST_GRADIENTS, _WORTH_ANOTHER = 4, 1.3

_LARGEST_BIAS_INPUT = 0.2
_OUTLYING_NORM = 4.0
_USUAL_SCALE_OF_NEW, _USUAL_SCALE_OF_PRETRAINED = 1.2, 0.7
# Of the usual spread. Something is always left to find, since the world drifts.
_LEAST_UNKNOWN, _LEFT_BY_NAMES, _MOSTLY_UNKNOWN = 0.25, 0.6, 0.8
_ROWS_AT_ONCE = 4096


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor

    @classmethod
    def of(cls, layer: nn.Linear) -> Affine:
        weight = layer.weight.detach().float().cpu()
        return cls(weight, 0 * weight[:, 0] if layer.bias is None else layer.bias.detach().float().cpu())

    def __call__(self, features: Tensor) -> Tensor:
        return functional.linear(features, self.weight, self.bias)


@torch.no_grad()
def fit_head(
    head: LinearHead, records: Batch, sample: Batch, steps: PrivateSteps, settings: Finetune
) -> None:
    """Train the head in place, with all of `steps`. The inputs of `records` and of `sample` are features."""
    scaling = _feature_scaling(head, records, sample, steps)
    steps = steps.of_residuals
    own = contribution(steps.expected_units, 1 / (steps.noise() * steps.expected_units or 1e-9)).precision
    unknown = math.sqrt(own / (own + head.precision))
    # Where releases know about as much as this run can learn, measuring what they have settled adds only
    # noise.
    is_first = unknown > _MOSTLY_UNKNOWN
    head = head if is_first else replace(head, groups=None)
    initial = _calibrated(head, records, scaling.centre, steps) if is_first else Affine.of(head.layer)
    fit = _Fit(head, records, scaling, initial, steps)
    if settings.learning_rate:
        change = _descend_as_asked(fit, steps, settings)
    else:
        # A new regression's change holds a part of its level, which a scale would move.
        is_searched = is_first and not (head.is_new and head.is_regression)
        search = steps.part(_FOR_THE_SEARCH * is_searched, last=True)
        problem = _problem(fit, sample, steps, max(unknown, _LEAST_UNKNOWN))
        first, problem = _first_gradients(fit, problem, steps)
        change, leverages = _descend(fit, first, problem, steps, settings)
        if search:
            change = change._replace(weight=change.weight * _line_search(fit, change, leverages, search))
    weight, bias = fit.scaling.on_features(change.weight)
    head.layer.weight.copy_(initial.weight + weight)
    if head.has_bias:
        head.layer.bias.copy_(initial.bias + change.bias + bias)


def _feature_scaling(head: LinearHead, records: Batch, sample: Batch, steps: PrivateSteps) -> Scaling:
    features, centred = sample["inputs"], head.has_bias
    ridge = ridge_of(steps.of_residuals.noise(), steps.expected_units)
    if head.is_made_up:
        guessed = from_sample(features, centred=False, ridge=None)
        return corrected(guessed, steps, records, ridge, centred=centred, guess=features.mean(dim=0))
    return corrected(
        from_sample(features, centred=centred, ridge=ridge), steps, records, ridge, centred=centred
    )


def _calibrated(head: LinearHead, records: Batch, centre: Tensor, steps: PrivateSteps) -> Affine:
    """A new head takes the base rates, and a pretrained one the best temperature.

    The noisy change would otherwise be rewarded for doing the same.
    """
    initial, rates = Affine.of(head.layer), head.base_rates
    weight, at_centre = initial.weight, initial(centre)
    lacks_rates = head.is_new or (head.is_zero_shot and not head.is_softmax)
    if head.has_bias and lacks_rates and rates and (part := steps.part(_FOR_BASE_RATES)):
        noise = part.noise()
        at_centre = rates.bias(part.mean(rates.vectors, len(at_centre), records), noise)
    if head.has_bias and not head.is_new and (part := steps.part(_FOR_THE_TEMPERATURE)):
        change = records["inputs"] @ weight.T - weight @ centre
        line = {"outputs": at_centre.expand_as(change), "change": change}
        weight = weight * max(best_scale(part, head.loss, records | line, usual=1.0), LEAST_SCALE)
    return Affine(weight, at_centre - weight @ centre)


class _Fit:
    """The records in the scaling's coordinates, with a last input for the bias.

    A record's weight gives its features norm 1 in the gradient, so that only its residual is clipped. A
    weight that does not depend on the label leaves the best probabilities as they are.
    """

    def __init__(
        self, head: LinearHead, records: Batch, scaling: Scaling, initial: Affine, steps: PrivateSteps
    ) -> None:
        self.head, self.scaling, self.initial, features = head, scaling, initial, records["inputs"]
        self.shape = (head.layer.out_features, features.shape[1] + 1)
        self._bias_input = min(math.sqrt(scaling.variances.max()), _LARGEST_BIAS_INPUT) * head.has_bias
        inputs = torch.full((len(features), self.shape[1]), self._bias_input, dtype=torch.float32)
        for raw, block in zip(features.split(_ROWS_AT_ONCE), inputs.split(_ROWS_AT_ONCE), strict=True):
            block[:, :-1] = scaling(raw)
        sizes = steps.examples.sizes[steps.examples.owners]
        self._shares = torch.from_numpy(
            np.minimum(sizes, steps.weighing.cap) / sizes / steps.weighing.mean_size
        ).float()
        self.records = records | {"inputs": inputs, "initial": initial(features)}
        self._weigh()

    def rescale(self, factors: Tensor) -> None:
        self.scaling = replace(self.scaling, factors=self.scaling.factors * factors)
        self.records["inputs"][:, :-1] *= factors
        self._weigh()

    def gradients(self, weight: Tensor, scale: float) -> Factors:
        def of(batch: Batch) -> tuple[Tensor, Tensor]:
            slopes = residuals(
                self.head.loss, batch, torch.addmm(batch["initial"], batch["inputs"], weight.T)
            )
            return scale * batch["weight"][:, None] * slopes, batch["inputs"]

        return of

    def descend(self, start: Tensor, scale: float, steps: PrivateSteps, schedule: Schedule) -> Affine:
        change = nn.ParameterList([weight := nn.Parameter(start)])
        steps.train(change, steps.outer(self.gradients(weight, scale), self.shape, self.records), schedule)
        found = weight - weight.mean(dim=0) * self.head.is_softmax
        return Affine(found[:, :-1], self._bias_input * found[:, -1])

    def _weigh(self) -> None:
        norms = self.records["inputs"].norm(dim=1).clamp(min=1e-6)
        weights = (_OUTLYING_NORM / norms).clamp(max=1) / norms
        self.records |= {"weight": weights, "influence": self._shares * weights * norms**2}


class _First(NamedTuple):
    """The first gradients' sum over their steps, and the scale of the loss that they are of."""

    total: Tensor
    steps: int
    scale: float


def _problem(fit: _Fit, sample: Batch, steps: PrivateSteps, unknown: float) -> Problem:
    head, features = fit.head, sample["inputs"]
    usual = fit.initial(fit.scaling.centre.expand_as(features) if head.is_made_up else features)
    spread = usual_spread(is_new=head.is_far, num_classes=max(head.layer.out_features * head.is_softmax, 2))
    curvatures = mean_curvatures(head.loss, sample, usual)
    return Problem(
        fit.scaling.variances,
        curvatures,
        steps.expected_units,
        steps.noise(1),
        spread * unknown * (_LEFT_BY_NAMES if head.is_zero_shot else 1),
        head.stiffening,
    )


def _first_gradients(fit: _Fit, problem: Problem, steps: PrivateSteps) -> tuple[_First, Problem]:
    """They show how far there is to go, and which features carry nothing. More are taken for as long as
    that changes much."""
    scale, count = problem.loss_scale(len(steps), is_softmax=fit.head.is_softmax), 0
    problem = found = replace(problem, curvatures=problem.curvatures * math.sqrt(scale))
    screening, total = None if fit.head.groups is None else Screening(fit.head.groups), torch.zeros(fit.shape)
    for _ in range(_MOST_FIRST_GRADIENTS):
        if not (part := steps.part(_FOR_A_FIRST_GRADIENT)):
            break
        noise, gradient = (
            part.noise(),
            part.mean_outer(fit.gradients(0 * total, scale), fit.shape, fit.records),
        )
        total, count = total + part.total * gradient, count + part.total
        found = replace(
            found,
            prior=replace(found, prior=problem.prior).spread(
                gradient[:, :-1], part.total, steps.mechanism.sample_rate
            ),
        )
        if not (screening and screening.is_worthwhile and noise):
            break
        fit.rescale(changes := screening.add(gradient[:, :-1], noise, steps.noise()))
        total[:, :-1] *= torch.minimum(changes, 1 / changes)
        if (own := screening.variances).max() > problem.variances.max():
            found = replace(found, variances=own)
        if changes.max() < _WORTH_ANOTHER:
            break
    return _First(total, count, scale), found


def _descend(
    fit: _Fit, first: _First, problem: Problem, steps: PrivateSteps, settings: Finetune
) -> tuple[Affine, Tensor]:
    """The change to the head, and the outputs' leverages."""
    count = len(steps) + first.steps
    length = problem.length(count)
    start = -(problem.largest_rates / max(first.steps, 1)).clamp(max=length / count)[:, None] * first.total
    rates, momentum = problem.rates(length, count, settings.averaging)
    # The loss is scaled to the clip norm, which then has no bearing on the result.
    schedule = Schedule(
        len(steps),
        1 / settings.clip_norm,
        "sgd",
        averaging=settings.averaging,
        momentum=momentum,
        scale=rates.repeat_interleave(fit.shape[1]),
    )
    if settings.optimizer == "adam":  # It divides by the size of a gradient's entries.
        entries = float(first.total.square().mean().sqrt()) / max(first.steps, 1) or 1 / start.numel()
        rate = float(rates.mean()) / (1 - momentum) * math.hypot(problem.noise, entries)
        schedule = Schedule(len(steps), rate, averaging=settings.averaging)
    return fit.descend(start, settings.clip_norm * first.scale, steps, schedule), problem.leverages(length)


def _descend_as_asked(fit: _Fit, steps: PrivateSteps, settings: Finetune) -> Affine:
    assert settings.learning_rate
    schedule = Schedule(
        len(steps), settings.learning_rate, settings.optimizer or "adam", averaging=settings.averaging
    )
    return fit.descend(torch.zeros(fit.shape), 1.0, steps, schedule)


def _line_search(fit: _Fit, change: Affine, leverages: Tensor, steps: PrivateSteps) -> float:
    """It calibrates, and at 0 it keeps the initial head.

    A record is judged as if it had been left out of training: its own pull is taken off its outputs.
    """
    head, records = fit.head, fit.records
    outputs, moved = records["initial"] + change.bias, records["inputs"][:, :-1] @ change.weight.T
    pull = residuals(head.loss, records, outputs + moved).renorm(2, 0, 1.0)
    line = {"outputs": outputs, "change": moved + records["influence"][:, None] * leverages * pull}
    usual = _USUAL_SCALE_OF_NEW if head.is_far else _USUAL_SCALE_OF_PRETRAINED
    return best_scale(steps, head.loss, records | line, usual=usual)


@torch.no_grad()
def calibrate(head: LinearHead, records: Batch, steps: PrivateSteps) -> None:
    """Give a trained head its best temperature, since clipping leaves a model too sure. Where units have
    several records, half of the steps shift its level."""
    level = steps.part(0.5 * (head.has_bias and steps.weighing.mean_size > 1), last=True)
    outputs = Affine.of(head.layer)(records["inputs"])
    line = {"outputs": torch.zeros_like(outputs), "change": outputs}
    scale = max(best_scale(steps, head.loss, records | line, usual=1.0), LEAST_SCALE)
    for parameter in head.layer.parameters():
        parameter.mul_(scale)
    if level:
        sample = head.sample()
        curvatures = mean_curvatures(head.loss, sample, Affine.of(head.layer)(sample["inputs"]))
        shift = best_level(level, head.loss, records | {"outputs": scale * outputs}, curvatures)
        head.layer.bias.add_(shift.to(head.layer.bias))


@torch.no_grad()
def asking(head: LinearHead, records: Batch, steps: PrivateSteps) -> Ask:
    """For a loss's own questions about the head's present outputs."""
    records = records | {"outputs": Affine.of(head.layer)(records["inputs"])}

    def ask(vectors: Callable[[Batch], Tensor], size: int, share: float) -> tuple[Tensor, float]:
        part = (share < 1 and steps.part(share)) or steps
        noise = part.noise() if part else 1e3
        return part.mean(vectors, size, records) if part else torch.zeros(size), noise

    return ask

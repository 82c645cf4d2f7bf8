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
from mixmin.privacy.clipping.model_loss import select
from mixmin.training.head_rate import Problem, limits_of, usual_spread
from mixmin.training.jobs import LinearHead
from mixmin.training.line_search import LEAST_SCALE, best_level, best_scale, mean_curvatures, residuals
from mixmin.training.loop import Schedule
from mixmin.training.private_scaling import corrected
from mixmin.training.scaling import Limits, Scaling, from_sample
from mixmin.training.steps import Factors, PrivateSteps

# Shares of the steps.
_FOR_BASE_RATES, _FOR_THE_TEMPERATURE, _FOR_THE_FIRST_GRADIENT = 0.02, 0.04, 0.1
_FOR_THE_SEARCH, _FOR_THE_LEVEL = 0.06, 0.04

_LARGEST_BIAS_INPUT = 0.2
_OUTLYING_NORM = 4.0
_USUAL_SCALE_OF_NEW, _USUAL_SCALE_OF_PRETRAINED = 1.2, 0.7
_LEAST_UNKNOWN = 0.5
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
    initial = _calibrated(head, records, scaling.centre, steps)
    bias_input = min(math.sqrt(scaling.variances.max()), _LARGEST_BIAS_INPUT) * head.has_bias
    scaled = _scaled(records, scaling, initial, bias_input, steps)
    usual = initial(scaling.centre.expand_as(sample["inputs"]) if head.is_made_up else sample["inputs"])

    is_automatic = not settings.learning_rate
    level = steps.part(
        _FOR_THE_LEVEL * (is_automatic and head.has_bias and steps.weighing.mean_size > 1), last=True
    )
    search = steps.part(_FOR_THE_SEARCH * is_automatic, last=True)
    # What earlier runs have learned leaves that much less to find, but never nothing, since the world drifts.
    own = contribution(steps.expected_units, 1 / (steps.noise() * steps.expected_units or 1e-9)).precision
    unknown = max(math.sqrt(own / (own + head.precision)), _LEAST_UNKNOWN)
    problem = Problem(
        scaling.variances,
        mean_curvatures(head.loss, sample, usual),
        steps.expected_units,
        steps.noise(1),
        _spread(head) * unknown,
    )
    change, leverages = _descend(head, scaled, problem, steps, settings)
    slopes, shift = change[:, :-1], bias_input * change[:, -1]
    if search:
        slopes = slopes * _line_search(head, scaled, Affine(slopes, shift), leverages, search)
    if level:
        # The larger curvature gives the shorter step.
        curvatures = problem.curvatures.maximum(mean_curvatures(head.loss, sample, usual + shift))
        outputs = scaled["initial"] + Affine(slopes, shift)(scaled["inputs"][:, :-1])
        shift = shift + best_level(level, head.loss, scaled | {"outputs": outputs}, curvatures)

    weight, bias = scaling.on_features(slopes)
    head.layer.weight.copy_(initial.weight + weight)
    if head.has_bias:
        head.layer.bias.copy_(initial.bias + shift + bias)


def _spread(head: LinearHead) -> float:
    return usual_spread(is_new=head.is_far, num_classes=max(head.layer.out_features * head.is_softmax, 2))


def _feature_scaling(head: LinearHead, records: Batch, sample: Batch, steps: PrivateSteps) -> Scaling:
    features, centred = sample["inputs"], head.has_bias
    slope = _spread(head) * float(mean_curvatures(head.loss, sample, Affine.of(head.layer)(features)).mean())
    limits = limits_of(steps.of_residuals.noise(), steps.expected_units, slope)
    if head.is_made_up:
        guessed = from_sample(features, centred=False, limits=None)
        return corrected(guessed, steps, records, limits, centred=centred, guess=features.mean(dim=0))
    if head.sites_differ:
        limits = Limits(limits.ridge, floor=0.0)
    return corrected(
        from_sample(features, centred=centred, limits=limits), steps, records, limits, centred=centred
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
        at_centre = rates.bias(
            part.mean(rates.vectors, rates.vectors(select(records, slice(0))).shape[1], records), noise
        )
    if head.has_bias and not head.is_new and (part := steps.part(_FOR_THE_TEMPERATURE)):
        change = records["inputs"] @ weight.T - weight @ centre
        line = {"outputs": at_centre.expand_as(change), "change": change}
        weight = weight * max(best_scale(part, head.loss, records | line, usual=1.0), LEAST_SCALE)
    return Affine(weight, at_centre - weight @ centre)


def _scaled(
    records: Batch, scaling: Scaling, initial: Affine, bias_input: float, steps: PrivateSteps
) -> Batch:
    """A record's weight gives its features norm 1 in the gradient, so that only its residual is clipped.

    A weight that does not depend on the label leaves the best probabilities as they are.
    """
    features, sizes = records["inputs"], steps.examples.sizes[steps.examples.owners]
    inputs = torch.full((len(features), features.shape[1] + 1), bias_input, dtype=torch.float32)
    for raw, block in zip(features.split(_ROWS_AT_ONCE), inputs.split(_ROWS_AT_ONCE), strict=True):
        block[:, :-1] = scaling(raw)
    norms = inputs.norm(dim=1).clamp(min=1e-6)
    weights = (_OUTLYING_NORM / norms).clamp(max=1) / norms
    shares = torch.from_numpy(
        np.minimum(sizes, steps.weighing.cap) / sizes / steps.weighing.mean_size
    ).float()
    further = {"initial": initial(features), "weight": weights, "influence": shares * weights * norms**2}
    return records | {"inputs": inputs} | further


def _descend(
    head: LinearHead, records: Batch, problem: Problem, steps: PrivateSteps, settings: Finetune
) -> tuple[Tensor, Tensor]:
    """The change to the head, and the outputs' leverages. A first gradient shows how far there is to go."""
    shape, count = (head.layer.out_features, records["inputs"].shape[1]), len(steps)
    change = nn.ParameterList([weight := nn.Parameter(torch.zeros(shape))])

    def factors(scale: float) -> Factors:
        def of(batch: Batch) -> tuple[Tensor, Tensor]:
            slopes = residuals(head.loss, batch, torch.addmm(batch["initial"], batch["inputs"], weight.T))
            return scale * batch["weight"][:, None] * slopes, batch["inputs"]

        return of

    if settings.learning_rate:
        schedule = Schedule(
            count, settings.learning_rate, settings.optimizer or "adam", averaging=settings.averaging
        )
        steps.train(change, steps.outer(factors(1.0), shape, records), schedule)
        return weight - weight.mean(dim=0) * head.is_softmax, torch.zeros(shape[0])

    scale, spread = problem.loss_scale(count, is_softmax=head.is_softmax), problem.prior
    problem, gradient = replace(problem, curvatures=problem.curvatures * math.sqrt(scale)), torch.zeros(shape)
    if first := steps.part(_FOR_THE_FIRST_GRADIENT):
        gradient = first.mean_outer(factors(scale), shape, records)
        spread = problem.spread(gradient[:, :-1], first.total, steps.mechanism.sample_rate)
    lengths = problem.lengths(spread, count)
    weight.copy_(-torch.minimum(lengths * first.total / count, problem.largest_rates)[:, None] * gradient)
    rates, momentum = problem.rates(lengths, count, settings.averaging)
    # The loss is scaled to the clip norm, which then has no bearing on the result.
    schedule = Schedule(
        len(steps),
        1 / settings.clip_norm,
        "sgd",
        averaging=settings.averaging,
        momentum=momentum,
        scale=rates.repeat_interleave(shape[1]),
    )
    if settings.optimizer == "adam":  # It divides by the size of a gradient's entries.
        size = math.hypot(problem.noise, float(gradient.square().mean().sqrt()) or 1 / weight.numel())
        schedule = Schedule(
            len(steps), float(rates.mean()) / (1 - momentum) * size, averaging=settings.averaging
        )
    steps.train(change, steps.outer(factors(settings.clip_norm * scale), shape, records), schedule)
    return weight - weight.mean(dim=0) * head.is_softmax, problem.leverages(lengths)


def _line_search(
    head: LinearHead, records: Batch, change: Affine, leverages: Tensor, steps: PrivateSteps
) -> float:
    """It calibrates, and at 0 it keeps the initial head.

    A record is judged as if it had been left out of training: its own pull is taken off its outputs.
    """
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
def recalibrate(head: LinearHead, records: Batch, steps: PrivateSteps) -> None:
    records = records | {"outputs": Affine.of(head.layer)(records["inputs"])}

    def ask(vectors: Callable[[Batch], Tensor], size: int, share: float) -> tuple[Tensor, float]:
        part = (share < 1 and steps.part(share)) or steps
        noise = part.noise() if part else 1.0
        return part.mean(vectors, size, records) if part else torch.zeros(size), noise

    assert head.recalibrate is not None
    head.recalibrate(ask)

"""Private line searches in a head's outputs: along a change, and in their level."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from mixmin.privacy.clipping import Batch, Loss
from mixmin.privacy.dp_sgd import UnitExamples
from mixmin.training.jobs import LinearHead
from mixmin.training.steps import PrivateSteps

SHORTEST_STRETCH = 0.1
"""Of a whole head, which then still ranks records as it did."""

_TRIED = np.array([0.3, 0.55, 0.8, 1.15, 1.7, 2.6])
_CHOICES, _SCALES = np.linspace(0, 4, 401), np.geomspace(0.2, 20, 21)
_LEVEL_IN_DOUBT = 0.15
_IDENTITY = nn.Identity()


def best_stretch(
    steps: PrivateSteps,
    examples: UnitExamples,
    loss: Loss,
    line: Callable[[Batch], tuple[Tensor, Tensor]],
    *,
    usual: float,
    count: int,
) -> float:
    """The multiple of a change with the least loss, where `line` gives a batch's outputs and their change.

    One query gives the loss's derivative at several multiples. Each record counts as if its largest change
    were 1, so that little is clipped. Where noise leaves the answer in doubt, it is shrunk to `usual`.
    """

    def derivatives(batch: Batch) -> Tensor:
        outputs, change = line(batch)
        along = change / change.abs().amax(dim=1, keepdim=True).clamp(min=1e-6) / math.sqrt(len(_TRIED))
        tried = (residuals(loss, batch, outputs + float(stretch) * change) for stretch in _TRIED)
        return torch.stack([(one * along).sum(dim=1) for one in tried], dim=1)

    curve = _fitted(steps.mean(examples, derivatives, len(_TRIED), count).numpy())
    best = float(_CHOICES[np.argmin(np.cumsum(curve))])
    slope = max(float(np.interp(2 * usual, _CHOICES, curve) - np.interp(usual / 2, _CHOICES, curve)), 0.0)
    variance = 3 * steps.noise(count) ** 2 / len(_TRIED)
    return best + (usual - best) * variance / (variance + slope**2) if variance else best


def best_level(
    steps: PrivateSteps,
    examples: UnitExamples,
    loss: Loss,
    outputs: Callable[[Batch], Tensor],
    curvatures: Tensor,
) -> Tensor:
    """A Newton step in the bias, towards the records' own rates, shrunk as far as it may be noise."""
    count, rate = steps.left, steps.mechanism.sample_rate
    variances = steps.noise(count) ** 2 + curvatures * (1 - rate) / (rate * count * steps.expected_units)
    mean = steps.mean(examples, lambda batch: residuals(loss, batch, outputs(batch)), len(curvatures), count)
    return -mean * curvatures / (curvatures**2 + variances / _LEVEL_IN_DOUBT**2)


@torch.no_grad()
def calibrate(head: LinearHead, loss: Loss, examples: UnitExamples, steps: PrivateSteps) -> None:
    """Give the head its best temperature with the steps that are left, since clipping leaves a model too
    sure. Where units have several records it also shifts the level, which then gets half of the steps."""
    layer = head.layer

    def outputs(batch: Batch) -> Tensor:
        return functional.linear(batch["inputs"], *(one.float().cpu() for one in layer.parameters()))

    def line(batch: Batch) -> tuple[Tensor, Tensor]:
        return torch.zeros(()), outputs(batch)

    for_the_level = (
        steps.left // 2 * ("bias" in dict(layer.named_parameters()) and steps.weighing.mean_size > 1)
    )
    stretch = best_stretch(steps, examples, loss, line, usual=1.0, count=steps.left - for_the_level)
    for parameter in layer.parameters():
        parameter.mul_(max(stretch, SHORTEST_STRETCH))
    if for_the_level:
        sample = head.sample()
        curvatures = mean_curvatures(loss, sample, outputs(sample))
        layer.bias.add_(best_level(steps, examples, loss, outputs, curvatures).to(layer.bias))


def _fitted(derivatives: NDArray[np.float32]) -> NDArray[np.float64]:
    """At each choice. A classifier's derivative levels off, and a regression's is straight."""
    fits = []
    for scale in _SCALES:
        line = np.polyfit(np.exp(-_TRIED / scale), derivatives, 1)
        misfit = np.square(np.polyval(line, np.exp(-_TRIED / scale)) - derivatives).sum()
        fits.append((misfit, np.polyval(line, np.exp(-_CHOICES / scale))))
    return np.asarray(min(fits, key=lambda fit: fit[0])[1])


def loss_of_outputs(loss: Loss, batch: Batch, outputs: Tensor) -> Tensor:
    return loss(_IDENTITY, batch | {"inputs": outputs})


def residuals(loss: Loss, batch: Batch, outputs: Tensor) -> Tensor:
    """The loss's derivatives in the outputs."""
    with torch.enable_grad():
        outputs = outputs.detach().requires_grad_()
        return torch.autograd.grad(loss_of_outputs(loss, batch, outputs).sum(), outputs)[0]


def mean_curvatures(loss: Loss, batch: Batch, outputs: Tensor) -> Tensor:
    """The loss's mean second derivative in each output, by Hutchinson's estimate."""
    signs = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0)).sign()
    with torch.enable_grad():
        outputs = outputs.detach().nan_to_num().requires_grad_()
        total = loss_of_outputs(loss, batch, outputs).sum()
        first = torch.autograd.grad(total, outputs, create_graph=True)[0]
        return (torch.autograd.grad(first, outputs, signs)[0] * signs).mean(dim=0).clamp(min=1e-3)

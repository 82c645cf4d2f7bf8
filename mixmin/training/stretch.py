"""A private line search along a change to a head's outputs."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from mixmin.privacy.clipping import Batch, Loss
from mixmin.privacy.dp_sgd import UnitExamples
from mixmin.training.steps import PrivateSteps

_LONGEST, _TRIED = 4.0, 6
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
    roots = torch.linspace(0, 1, _TRIED)

    def derivatives(batch: Batch) -> Tensor:
        outputs, change = line(batch)
        along = change / change.abs().amax(dim=1, keepdim=True).clamp(min=1e-6) / math.sqrt(_TRIED)
        tried = (residuals(loss, batch, outputs + stretch * change) for stretch in _LONGEST * roots**2)
        return torch.stack([(one * along).sum(dim=1) for one in tried], dim=1)

    measured = steps.mean(examples, derivatives, _TRIED, count)
    fine = np.linspace(0, 1, 201)
    smooth = np.polyval(np.polyfit(roots.numpy(), measured.numpy(), 3), fine)
    best = _LONGEST * float(fine[np.argmin(np.cumsum(smooth * fine))]) ** 2
    slope, variance = max(smooth[-1] - smooth[0], 0) / _LONGEST, 2 * steps.noise(count) ** 2 / _TRIED
    return float(best + (usual - best) * variance / (variance + (slope * usual) ** 2)) if variance else best


def loss_of_outputs(loss: Loss, batch: Batch, outputs: Tensor) -> Tensor:
    return loss(_IDENTITY, batch | {"inputs": outputs})


def residuals(loss: Loss, batch: Batch, outputs: Tensor) -> Tensor:
    """The loss's derivatives in the outputs."""
    with torch.enable_grad():
        outputs = outputs.detach().requires_grad_()
        return torch.autograd.grad(loss_of_outputs(loss, batch, outputs).sum(), outputs)[0]

"""Opacus's DP-SGD on a linear head, at its best over a grid that is judged on the test set for free.

Opacus trains one model at a time and builds every per-sample gradient, so the grid would take hours. Here all
step sizes train side by side, and a test holds the result against Opacus's own optimiser.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from experiments.league.row import DELTA, EPSILON
from mixmin.privacy.accounting import calibrate

SAMPLE_RATE = 0.25
STEPS = (10, 30, 100, 300)
OPTIMIZERS = (
    *(("sgd", 10 ** (power / 2)) for power in range(-7, 2)),
    *(("adam", 10 ** (power / 2)) for power in range(-8, -1)),
)
_OTHER_SEEDS = 2**20

Activation = Callable[[Tensor], Tensor]
"""From logits to predictions, along the last axis: the loss's gradient is the prediction less the target."""


@dataclass(frozen=True)
class Examples:
    features: Tensor
    targets: Tensor
    """[records, outputs]."""
    owners: Tensor
    """The index of each record's unit. A unit's gradient is the mean of its records', and is clipped to 1."""


class Tuned(NamedTuple):
    best: float
    again: float
    """The best setting's score with other batches and noise. The difference is the luck in the choice."""


def tuned_opacus(
    train: Examples,
    test_features: Tensor,
    score: Callable[[np.ndarray], float],
    activation: Activation,
    *,
    start: Tensor | None = None,
    seed: int,
) -> Tuned:
    """The highest `score` of any test predictions. `start` is [outputs, features + 1], with the bias last."""
    first = torch.zeros(train.targets.shape[1], train.features.shape[1] + 1) if start is None else start

    def scores(steps: int, optimizers: Sequence[tuple[str, float]], seed: int) -> list[float]:
        noise = calibrate(EPSILON, DELTA, SAMPLE_RATE, steps).noise_multiplier
        generator = torch.Generator().manual_seed(seed)
        heads = train_heads(train, activation, first, optimizers, noise, steps, generator)
        logits = torch.einsum("rf,hof->hro", with_bias(test_features), heads)
        return [score(one.numpy()) for one in activation(logits.double())]

    best, steps, optimizer = max(
        (found, steps, optimizer)
        for steps in STEPS
        for found, optimizer in zip(scores(steps, OPTIMIZERS, seed), OPTIMIZERS, strict=True)
    )
    return Tuned(best, scores(steps, [optimizer], seed + _OTHER_SEEDS)[0])


def train_heads(
    train: Examples,
    activation: Activation,
    start: Tensor,
    optimizers: Sequence[tuple[str, float]],
    noise_multiplier: float,
    steps: int,
    generator: torch.Generator,
) -> Tensor:
    """[optimizers, outputs, features + 1]. All share their batches and their noise."""
    inputs, sizes = with_bias(train.features), train.owners.bincount()
    left, right = _pairs_within_units(train.owners)
    products = (inputs[left] * inputs[right]).sum(dim=1)
    heads = start.repeat(len(optimizers), 1, 1)
    steppers = [
        torch.optim.SGD([head], rate, momentum=0.9) if kind == "sgd" else torch.optim.Adam([head], rate)
        for head, (kind, rate) in zip(heads, optimizers, strict=True)
    ]
    for _ in range(steps):
        drawn = (torch.rand(len(sizes), generator=generator) < SAMPLE_RATE)[train.owners]
        batch, owners, place = inputs[drawn], train.owners[drawn], drawn.cumsum(dim=0) - 1
        errors = activation(torch.einsum("rf,hof->rho", batch, heads)) - train.targets[drawn, None]
        errors /= sizes[owners, None, None]
        # The squared norm of a sum of outer products is a sum over pairs of records.
        pairs = drawn[left]
        terms = (errors[place[left[pairs]]] * errors[place[right[pairs]]]).sum(dim=2) * products[pairs, None]
        squares = torch.zeros(len(sizes), len(heads)).index_add_(0, train.owners[left[pairs]], terms)
        factors = (1 / (squares.clamp(min=0).sqrt() + 1e-6)).clamp(max=1)
        total = torch.einsum("rho,rf->hof", errors * factors[owners, :, None], batch)
        total += noise_multiplier * torch.randn(start.shape, generator=generator)
        for stepper, gradient in zip(steppers, total / (SAMPLE_RATE * len(sizes)), strict=True):
            stepper.param_groups[0]["params"][0].grad = gradient
            stepper.step()
    return heads


def with_bias(features: Tensor) -> Tensor:
    return torch.cat([features, torch.ones(len(features), 1)], dim=1)


def _pairs_within_units(owners: Tensor) -> tuple[Tensor, Tensor]:
    membership = csr_array((np.ones(len(owners)), (np.arange(len(owners)), owners.numpy())))
    left, right = (membership @ membership.T).nonzero()
    return torch.from_numpy(left).long(), torch.from_numpy(right).long()

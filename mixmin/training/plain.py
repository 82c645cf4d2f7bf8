"""Training on public data, which needs no clipping and no noise."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from mixmin.config.sections import Pretrain
from mixmin.errors import InputError
from mixmin.mixture.sampler import MixtureSampler
from mixmin.privacy.clipping import Batch, Loss, sound_backward
from mixmin.privacy.clipping.precision import autocast, full_precision
from mixmin.training.checkpoint import Checkpoint
from mixmin.training.jobs import Pretraining
from mixmin.training.loop import Schedule, train, trained_parameters
from mixmin.training.ranks import Ranks
from mixmin.training.step_size import plain_learning_rate

_MAX_GRADIENT_NORM = 1.0


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Fix torch's randomness for public work, such as new weights, and leave the caller's as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@dataclass(frozen=True)
class PlainGradient:
    """The gradient of a batch's mean loss. Each rank loads and computes its own share of the batch."""

    module: nn.Module
    loss: Loss
    load: Callable[[int, slice], Batch]
    """Some records of a step's batch."""
    batch_size: int
    ranks: Ranks

    def starting_at(self, first: int) -> Iterator[torch.Tensor]:
        return map(self, count(first))

    def __call__(self, step: int) -> torch.Tensor:
        parameters, device = list(trained_parameters(self.module).values()), self.ranks.device
        if self.ranks.rank < self.batch_size:
            batch = self.load(step, slice(self.ranks.rank, None, self.ranks.size))
            with full_precision(device):
                with torch.enable_grad(), autocast(device, enabled=self.ranks.autocast):
                    losses = self.loss(self.module, {name: value.to(device) for name, value in batch.items()})
                    mean = losses.float().sum() / self.batch_size
                with sound_backward(mean):
                    parts = torch.autograd.grad(mean, parameters, materialize_grads=True)
        else:
            parts = tuple(map(torch.zeros_like, parameters))
        gradient = self.ranks.sum(torch.cat([part.reshape(-1) for part in parts]))
        norm = float(gradient.norm())
        if not np.isfinite(norm):
            raise InputError(f"training on public data diverged at step {step + 1}; lower its learning_rate")
        return gradient.mul_(_MAX_GRADIENT_NORM / max(norm, _MAX_GRADIENT_NORM))


def train_on_mixture(
    job: Pretraining,
    settings: Pretrain,
    *,
    seed: int,
    ranks: Ranks,
    checkpoint: Checkpoint | None = None,
) -> None:
    if job.head_first and settings.head_steps:
        first = Pretrain(steps=settings.head_steps, batch_size=settings.batch_size)
        train_on_mixture(job.head_first(), first, seed=seed, ranks=ranks)
    sampler = MixtureSampler(job.shares, job.sizes, settings.batch_size, seed)

    def load(step: int, part: slice) -> Batch:
        domains, indices = sampler.batch(step)
        draws = np.random.default_rng([seed, step, 2]).random((len(domains), job.num_draws))
        return job.load(domains[part], indices[part], draws[part])

    rate = settings.learning_rate or plain_learning_rate(job, settings.optimizer)
    schedule = Schedule(
        settings.steps,
        rate,
        settings.optimizer,
        decay=True,
        head=job.head,
        head_learning_rate=rate * job.head_speed_up,
    )
    gradient = PlainGradient(job.module, job.loss, load, settings.batch_size, ranks)
    train(job.module, gradient.starting_at, schedule, title="Pretraining", checkpoint=checkpoint)
    job.finish()


def train_proxy(
    module: nn.Module,
    loss: Loss,
    load: Callable[[NDArray[np.int64]], Batch],
    num_records: int,
    *,
    steps: int,
    seed: int,
    ranks: Ranks,
    batch_size: int = 32,
    learning_rate: float = 3e-3,
) -> None:
    """The train function that the proxies are given."""
    sampler = MixtureSampler(np.ones(1), np.array([num_records]), batch_size, seed)
    gradient = PlainGradient(
        module.to(ranks.device),
        loss,
        lambda step, part: load(sampler.batch(step)[1][part]),
        batch_size,
        ranks,
    )
    train(module, gradient.starting_at, Schedule(steps, learning_rate, decay=True), title="Training a proxy")

"""The one training loop. Proxies, pretraining and DP-SGD differ only in where the gradient comes from."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from mixmin.config.sections import Optimizer
from mixmin.progress import Status, track
from mixmin.training.adam import NoiseCorrectedAdam
from mixmin.training.checkpoint import Checkpoint, Tensors

Gradients = Callable[[int], Iterator[torch.Tensor]]
"""Each step's gradient from a given step on: one flat tensor, in the order of `trained_parameters`."""

MOMENTUM = 0.9
_WARM_UP_SHARE = 0.05


@dataclass(frozen=True)
class Schedule:
    steps: int
    learning_rate: float
    optimizer: Optimizer = "adam"
    decay: bool = False
    """Warm up, then follow a cosine to 0. Otherwise the step size is constant."""
    averaging: float = 0.0
    """The model ends as its mean over this last share of the steps."""
    head: tuple[str, ...] = ()
    head_learning_rate: float | None = None
    momentum: float = MOMENTUM
    noise: float = 0.0
    """The deviation of the noise in each entry of a gradient, which Adam then corrects for."""
    scale: torch.Tensor | None = None
    """Multiplies each flat gradient, which under SGD gives each weight its own step size."""

    def factor(self, step: int) -> float:
        if not self.decay:
            return 1.0
        warm_up = min(1.0, (step + 1) / (_WARM_UP_SHARE * self.steps))
        return warm_up * (1 + math.cos(math.pi * step / self.steps)) / 2


def trained_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def set_gradients(parameters: Collection[nn.Parameter], flat: torch.Tensor) -> None:
    for parameter, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        # The fused optimizer walks a parameter and its gradient in memory order, so layouts must agree.
        part = part.view(parameter.shape).to(parameter.dtype)
        parameter.grad = part if parameter.is_contiguous() else torch.empty_like(parameter).copy_(part)


def train(
    module: nn.Module,
    gradients: Gradients,
    schedule: Schedule,
    *,
    title: str,
    status: Status | None = None,
    checkpoint: Checkpoint | None = None,
) -> None:
    """Train `module` in place.

    A step must depend on its number and the weights alone, so that it can resume.
    """
    trainer = _Trainer(module, schedule)
    first = 0
    if checkpoint is not None and (saved := checkpoint.load()) is not None:
        first = saved[0]
        trainer.restore(saved[1])
    coming = gradients(first)
    for step in track(
        range(first, schedule.steps), title, status or (lambda done: f"step {done}/{schedule.steps}")
    ):
        trainer.step(step, next(coming))
        if checkpoint is not None and checkpoint.is_due:
            checkpoint.save(step + 1, trainer.state())
    trainer.take_average()


class _Trainer:
    def __init__(self, module: nn.Module, schedule: Schedule) -> None:
        self._module, self._schedule = module, schedule
        self._parameters = trained_parameters(module)
        self._first_averaged = schedule.steps - round(schedule.averaging * schedule.steps)
        self._average: Tensors = {}
        head_rate = schedule.head_learning_rate or schedule.learning_rate
        groups = [
            {"params": members, "peak": head_rate if in_head else schedule.learning_rate}
            for in_head in (False, True)
            if (members := [p for name, p in self._parameters.items() if (name in schedule.head) == in_head])
        ]
        self._optimizer: torch.optim.Optimizer
        if schedule.optimizer == "sgd":
            self._optimizer = torch.optim.SGD(groups, momentum=schedule.momentum)
        elif schedule.noise:
            self._optimizer = NoiseCorrectedAdam(
                groups, betas=(schedule.momentum, 0.999), noise=schedule.noise
            )
        else:
            self._optimizer = torch.optim.Adam(groups, betas=(schedule.momentum, 0.999), fused=True)

    @torch.no_grad()
    def step(self, step: int, gradient: torch.Tensor) -> None:
        scale = self._schedule.scale
        set_gradients(self._parameters.values(), gradient if scale is None else gradient * scale)
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak"] * self._schedule.factor(step)
        self._optimizer.step()
        self._optimizer.zero_grad()
        if step == self._first_averaged:
            self._average = {name: parameter.clone() for name, parameter in self._parameters.items()}
        elif step > self._first_averaged:
            for name, mean in self._average.items():
                mean.lerp_(self._parameters[name], 1 / (step - self._first_averaged + 1))

    @torch.no_grad()
    def take_average(self) -> None:
        for name, mean in self._average.items():
            self._parameters[name].copy_(mean)

    def state(self) -> Tensors:
        state = {f"model/{name}": value for name, value in self._changing().items()}
        state |= {f"average/{name}": mean for name, mean in self._average.items()}
        for index, moments in self._optimizer.state_dict()["state"].items():
            state |= {f"optimizer/{index}/{name}": value for name, value in moments.items()}
        return state

    @torch.no_grad()
    def restore(self, state: Tensors) -> None:
        changing = self._changing()
        moments: dict[int, Tensors] = {}
        for key, value in state.items():
            kind, _, name = key.partition("/")
            if kind == "model":
                changing[name].copy_(value)
            elif kind == "average":
                self._average[name] = value.to(changing[name].device)
            else:
                index, _, moment = name.partition("/")
                moments.setdefault(int(index), {})[moment] = value
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})

    def _changing(self) -> Tensors:
        statistics = {
            f"{prefix}.{name}": buffer
            for prefix, layer in self._module.named_modules()
            for name, buffer in layer.named_buffers(recurse=False)
            if layer.training
        }
        return statistics | self._parameters

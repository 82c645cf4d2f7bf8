"""A trained network: one trunk for a set of images, with an output for each of its labels."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from proxies.base import Block, Indices, Inputs, Labels, State

Batch = dict[str, torch.Tensor]
Train = Callable[
    [nn.Module, Callable[[nn.Module, Batch], torch.Tensor], Callable[[Indices], Batch], int], None
]
"""Trains a module, given a loss for each record, a loader of records by number, and how many there are."""


class NetworkProxy:
    """`module` takes pixels in [-1, 1] and gives a logit for each label."""

    def __init__(self, module: nn.Module, train: Train) -> None:
        self._module, self._train = module.eval(), train

    def fit(self, inputs: Inputs, labels: Labels) -> None:
        def load(rows: Indices) -> Batch:
            return {"pixels": torch.from_numpy(inputs[rows]), "labels": torch.from_numpy(labels[rows])}

        self._train(self._module, _loss, load, len(inputs))
        self._module.eval()

    @torch.no_grad()
    def scores(self, batch: Block) -> Block:
        device = next(self._module.parameters()).device
        return _logits(self._module, torch.from_numpy(batch).to(device)).cpu().numpy()

    def state_dict(self) -> State:
        return {name: np.ascontiguousarray(value.cpu()) for name, value in self._module.state_dict().items()}

    def load_state_dict(self, state: State) -> None:
        self._module.load_state_dict({name: torch.tensor(value) for name, value in state.items()})


def _logits(module: nn.Module, pixels: torch.Tensor) -> torch.Tensor:
    logits: torch.Tensor = module(pixels / 127.5 - 1)
    return logits.float()


def _loss(module: nn.Module, batch: Batch) -> torch.Tensor:
    labels = batch["labels"].float()
    return functional.binary_cross_entropy_with_logits(
        _logits(module, batch["pixels"]), labels.clamp(min=0), weight=(labels >= 0).float(), reduction="none"
    ).sum(dim=1)

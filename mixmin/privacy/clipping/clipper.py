"""The sum over units of clipped gradients, by one backward pass a unit."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

Batch = dict[str, Tensor]
Loss = Callable[[nn.Module, Batch], Tensor]


class Clipper:
    """Guarantee: adding or removing one unit moves `sum` by at most `clip_norm`."""

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        *,
        clip_norm: float,
        physical_batch_size: int,
        head: Collection[str] = (),
        head_share: float | None = None,
        autocast: bool = False,
    ) -> None:
        self._model, self._loss, self._size, self._autocast = model, loss, physical_batch_size, autocast
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._device = next(iter(self._parameters.values())).device
        in_head = torch.cat([torch.full((p.numel(),), n in head) for n, p in self._parameters.items()])
        shares = [(in_head | ~in_head, 1.0)]
        if head_share is not None:
            shares = [(in_head, head_share), (~in_head, 1 - head_share)]
        self._limits = [(mask.to(self._device), math.sqrt(share) * clip_norm) for mask, share in shares]

    def sum(self, units: NDArray[Any], load: Callable[[NDArray[np.intp]], Batch]) -> Tensor:
        """The flat sum over units of the clipped gradient of the unit's mean loss."""
        parameters = list(self._parameters.values())
        total = torch.zeros(sum(p.numel() for p in parameters), device=self._device)
        for unit in np.unique(units):
            positions = np.flatnonzero(units == unit)
            gradient = torch.zeros_like(total)
            for start in range(0, len(positions), self._size):
                batch = {
                    k: v.to(self._device) for k, v in load(positions[start : start + self._size]).items()
                }
                with torch.autocast(self._device.type, torch.bfloat16, enabled=self._autocast):
                    loss = self._loss(self._model, batch).float().sum() / len(positions)
                parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
                gradient += torch.cat([part.reshape(-1) for part in parts])
            if gradient.norm().isfinite():
                for mask, limit in self._limits:
                    total += gradient * mask * (limit / (gradient * mask).norm()).clamp(max=1)
        return total

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of `flat`, by parameter name."""
        parts = flat.split([p.numel() for p in self._parameters.values()])
        return {n: part.view(p.shape) for (n, p), part in zip(self._parameters.items(), parts, strict=True)}


def clipped_gradient_sum(
    model: nn.Module, loss: Loss, batch: Batch, *, units: ArrayLike | Tensor, clip_norm: float
) -> dict[str, Tensor]:
    """The sum over units of the clipped gradient of the unit's mean loss."""
    ids = np.asarray(units)
    clipper = Clipper(model, loss, clip_norm=clip_norm, physical_batch_size=max(1, len(ids)))
    return clipper.unflatten(clipper.sum(ids, lambda rows: {k: v[rows] for k, v in batch.items()}))

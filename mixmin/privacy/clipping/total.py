"""The running sum, and the norms that each unit is clipped to on its way in."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mixmin.privacy.clipping.gradients import channels_last, squared_norms
from mixmin.privacy.clipping.memory import empty
from mixmin.privacy.clipping.model_loss import ModelLoss


class ClippedTotal:
    """A flat sum of gradients. Parameters are in groups, each with its own clip norm."""

    def __init__(self, model_loss: ModelLoss, groups: Sequence[int], clip_norms: Sequence[float]) -> None:
        self._parameters = model_loss.parameters
        sizes = [parameter.numel() for parameter in self._parameters]
        self._flat = empty(sum(sizes), dtype=model_loss.dtype, device=model_loss.device).zero_()
        self.parts = self._flat.split(sizes)
        """For each parameter, flat, and until `finish` in the order of `channels_last`."""
        self.groups = groups
        self.clip_norms = torch.tensor(clip_norms, dtype=torch.float64, device=model_loss.device)[:, None]

    def weights(self, squares: Tensor) -> Tensor:
        """The clipping factors, from squared norms of [groups, units]."""
        return (self.clip_norms / squares.sqrt()).clamp(max=1)

    def add_unit(self, gradients: dict[int, Tensor]) -> None:
        """Clip and add one unit's gradient, by parameter index. If it is not finite, add nothing."""
        rows = {index: channels_last(gradient).reshape(1, -1) for index, gradient in gradients.items()}
        squares = self._squares(rows)
        overflowed = not squares.isfinite().all()
        if overflowed:
            rows = {index: row.double() for index, row in rows.items()}
            squares = self._squares(rows)
            if not squares.isfinite().all():
                return
        weights = self.weights(squares).flatten().tolist()
        for index, row in rows.items():
            weight = weights[self.groups[index]]
            if overflowed:  # The weight may be too small for single precision.
                self.parts[index].add_(row[0] * weight)
            else:
                self.parts[index].add_(row[0], alpha=weight)

    def _squares(self, rows: dict[int, Tensor]) -> Tensor:
        squares = torch.zeros_like(self.clip_norms)
        for index, row in rows.items():
            squares[self.groups[index]] += squared_norms(row)
        return squares

    def finish(self) -> Tensor:
        """The sum, with each parameter in its own order."""
        for part, parameter in zip(self.parts, self._parameters, strict=True):
            if parameter.ndim >= 4:
                held = part.view(channels_last(parameter).shape).movedim(-1, 1)
                part.copy_(held.reshape(-1))
        return self._flat

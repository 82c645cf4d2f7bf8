"""The running sum, and the limits that each unit is clipped to on its way in."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mixmin.privacy.clipping.gradients import channels_last, squared_norms
from mixmin.privacy.clipping.memory import empty
from mixmin.privacy.clipping.objective import Objective


class ClippedTotal:
    """A flat sum of gradients. Parameters are in groups, and each group has its own limit on the norm."""

    def __init__(self, objective: Objective, groups: Sequence[int], limits: Sequence[float]) -> None:
        self._parameters = objective.parameters
        sizes = [parameter.numel() for parameter in self._parameters]
        self._flat = empty(sum(sizes), dtype=objective.dtype, device=objective.device).zero_()
        self.parts = self._flat.split(sizes)
        """For each parameter, flat, and until `finish` in the order of `channels_last`."""
        self.groups = groups
        self.limits = torch.tensor(limits, dtype=torch.float64, device=objective.device)[:, None]

    def weights(self, squares: Tensor) -> Tensor:
        """What to multiply by, from squared norms of [groups, units]."""
        return (self.limits / squares.sqrt()).clamp(max=1)

    def add_unit(self, gradients: dict[int, Tensor]) -> None:
        """Clip and add one unit's gradient, by parameter position. If it is not finite, add nothing."""
        rows = {position: channels_last(gradient).reshape(1, -1) for position, gradient in gradients.items()}
        squares = self._squares(rows)
        overflowed = not squares.isfinite().all()
        if overflowed:
            rows = {position: row.double() for position, row in rows.items()}
            squares = self._squares(rows)
            if not squares.isfinite().all():
                return
        weights = self.weights(squares).flatten().tolist()
        for position, row in rows.items():
            weight = weights[self.groups[position]]
            if overflowed:  # The weight may be too small for single precision.
                self.parts[position].add_(row[0] * weight)
            else:
                self.parts[position].add_(row[0], alpha=weight)

    def _squares(self, rows: dict[int, Tensor]) -> Tensor:
        squares = torch.zeros_like(self.limits)
        for position, row in rows.items():
            squares[self.groups[position]] += squared_norms(row)
        return squares

    def finish(self) -> Tensor:
        """The sum, with each parameter in its own order."""
        for part, parameter in zip(self.parts, self._parameters, strict=True):
            if parameter.ndim >= 4:
                held = part.view(channels_last(parameter).shape).movedim(-1, 1)
                part.copy_(held.reshape(-1))
        return self._flat

"""The running sum, and the norms that each unit is clipped to on its way in."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from mixmin.privacy.clipping.gradients import channels_last, squared_norms
from mixmin.privacy.clipping.memory import empty
from mixmin.privacy.clipping.model_loss import ModelLoss
from mixmin.privacy.clipping.transfer import send

MOST_UNITS_IN_SINGLE = 2**13
"""A sum of more is held in double precision. In single, its last place would pass a thousandth of a clip
norm."""

_LONGEST_PRODUCT_IN_SINGLE = 256


class ClippedTotal:
    """A flat sum of `num_units` gradients. Parameters are in groups, each with its own clip norm."""

    def __init__(
        self, model_loss: ModelLoss, groups: Sequence[int], clip_norms: Sequence[float], num_units: int = 0
    ) -> None:
        self._parameters, self._dtype = model_loss.parameters, model_loss.dtype
        dtype = torch.float64 if num_units > MOST_UNITS_IN_SINGLE else self._dtype
        sizes = [parameter.numel() for parameter in self._parameters]
        self._flat = empty(sum(sizes), dtype=dtype, device=model_loss.device).zero_()
        self.parts = self._flat.split(sizes)
        """For each parameter, flat, and until `finish` in the order of `channels_last`."""
        self.groups = groups
        self.clip_norms = send(torch.tensor(clip_norms, dtype=torch.float64), model_loss.device)[:, None]

    def dtype_of_products(self, num_records: int) -> torch.dtype:
        """Large models have small physical batches, whose products would take too long in double
        precision."""
        return self._flat.dtype if num_records > _LONGEST_PRODUCT_IN_SINGLE else self._dtype

    def weights(self, squares: Tensor) -> Tensor:
        """The clipping factors, from squared norms of [groups, units]."""
        return (self.clip_norms / squares.sqrt()).clamp(max=1)

    def add_unit(self, gradients: dict[int, Tensor]) -> None:
        """Clip and add one unit's gradient, by parameter index. If it is not finite, add nothing."""
        rows = {index: channels_last(gradient).reshape(1, -1) for index, gradient in gradients.items()}
        if self._flat.is_cpu and (squares := self._squares(rows.items())).isfinite().all():
            factors = self.weights(squares).flatten().tolist()
            for index, row in rows.items():
                self.parts[index].add_(row[0], alpha=factors[self.groups[index]])
            return
        # The squares of a finite gradient may overflow single precision, and its weight may underflow. To
        # ask an accelerator whether they did would make the host wait.
        squares = self._squares((index, row.double()) for index, row in rows.items())
        weights, is_finite = self.weights(squares), squares.isfinite().all()
        for index, row in rows.items():
            self.parts[index].add_(torch.where(is_finite, row[0] * weights[self.groups[index]], 0))

    def _squares(self, rows: Iterable[tuple[int, Tensor]]) -> Tensor:
        squares = torch.zeros_like(self.clip_norms)
        for index, row in rows:
            squares[self.groups[index]] += squared_norms(row)
        return squares

    def finish(self) -> Tensor:
        """The sum, with each parameter in its own order."""
        for part, parameter in zip(self.parts, self._parameters, strict=True):
            if parameter.ndim >= 4:
                held = part.view(channels_last(parameter).shape).movedim(-1, 1)
                part.copy_(held.reshape(-1))
        return self._flat

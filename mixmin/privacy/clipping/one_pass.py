"""Clip all units of a physical batch with one forward and one backward pass."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from mixmin.privacy.clipping.fallback import NoOnePass
from mixmin.privacy.clipping.gradients import Outer, UnitGradients, form
from mixmin.privacy.clipping.model_loss import Batch, ModelLoss, count_records
from mixmin.privacy.clipping.total import ClippedTotal
from mixmin.privacy.clipping.tracer import Operand, Tap, Trace
from mixmin.privacy.clipping.units import Units

# The rounding error that a squared norm may hold is added to it, to be on the safe side. Where that would be
# more than this share of it, the unit is left to autograd.
_MAX_MARGIN = 2**-13
_MAX_NAMED = 4


def add_in_one_pass(
    model_loss: ModelLoss, batch: Batch, sizes: NDArray[np.intp], total: ClippedTotal
) -> Tensor:
    """Add the clipped gradients of units that hold `sizes` records each, in that order, or raise NoOnePass.

    Returns, on the device, whether each unit was left out because its norm could not be trusted. Nothing here
    makes the host wait for an accelerator.
    """
    collector = _Collector(model_loss, Units(sizes, model_loss.device), total)
    shares = np.zeros(count_records(batch))
    shares[: sizes.sum()] = np.repeat(1 / sizes, sizes)
    with model_loss.isolated():
        trace = Trace(model_loss, len(shares), collector.on_backward)
        losses = trace.forward(model_loss.losses, batch)
        collector.uses_to_come.update(trace.uses)
        if untapped := model_loss.gradients(trace, losses, torch.from_numpy(shares), trace.anchor):
            names = ", ".join(model_loss.names[index] for index in sorted(untapped)[:_MAX_NAMED])
            raise NoOnePass(f"some parameters are used where it cannot be seen, or have hooks ({names})")
    with torch.no_grad():
        return collector.clip_and_add()


class _Collector:
    """Turns each tapped call's input and output gradient into per-unit gradients, and takes their norms."""

    def __init__(self, model_loss: ModelLoss, units: Units, total: ClippedTotal) -> None:
        self._parameters, self._dtype = model_loss.parameters, model_loss.dtype
        self._units, self._total = units, total
        self.uses_to_come = Counter[int]()
        self._gradients = defaultdict[int, UnitGradients](partial(UnitGradients, units, self._dtype))
        self._squares, self._errors = total.clip_norms.new_zeros(2, len(total.clip_norms), units.count)

    def on_backward(self, tap: Tap, inputs: Tensor | None, outputs: Tensor) -> None:
        num_records = self._units.num_records
        rows = slice(num_records * tap.rows_per_record)
        outputs = outputs[rows].to(self._dtype)
        inputs = outputs if inputs is None else inputs[rows]
        if inputs.is_floating_point():
            inputs = inputs.to(self._dtype)
        for operand, rule in tap.operands:
            part = rule(inputs, outputs, num_records)
            part = self._units.sum(part) if isinstance(part, Tensor) else part
            for index, own in self._to_parameters(operand, part):
                self._gradients[index].add(own)
        # Norms are cheapest now, while the gradient is in the cache.
        self.uses_to_come.subtract(tap.sources)
        for index in tap.sources:
            if self.uses_to_come[index] == 0:
                self._measure(index)

    def _measure(self, index: int) -> None:
        group = self._total.groups[index]
        self._gradients[index].measure(self._squares[group], self._errors[group])

    def clip_and_add(self) -> Tensor:
        """Returns whether each unit was left out."""
        for index in self._gradients:
            if self.uses_to_come[index] > 0:  # The loss does not depend on one of its uses.
                self._measure(index)
        total, squares, margin = self._total, self._squares, self._errors
        precise = margin <= _MAX_MARGIN * torch.maximum(squares, total.clip_norms.square())
        weights = total.weights(squares.clamp(min=0) + margin)
        # A denormal weight may round up to nearly twice its value.
        trusted = precise & (squares + margin).isfinite() & (weights >= torch.finfo(self._dtype).tiny)
        left_out: Tensor = ~trusted.all(0)
        by_group = (
            weights.masked_fill(left_out, 0).to(total.dtype_of_products(self._units.num_records)).unbind()
        )
        dropped = None if left_out.is_cpu and not left_out.any() else left_out
        while self._gradients:
            index, gradients = self._gradients.popitem()
            gradients.add_to(total.parts[index], by_group[total.groups[index]], dropped)
        return left_out

    def _to_parameters(self, operand: Operand, part: Tensor | Outer) -> Iterator[tuple[int, Tensor | Outer]]:
        """Carry the units' gradients from an operand back to the parameters that it was computed from."""
        tensor, indices = operand.tensor, sorted(operand.sources)
        sources = [self._parameters[index] for index in indices]
        source = sources[0]
        if tensor is source:
            yield indices[0], part
            return
        is_view = tensor._base is source and source.is_contiguous() and operand.is_intact
        is_reversed = (tensor.shape, tensor.stride()) == (source.shape[::-1], source.stride()[::-1])
        if is_view and source.ndim == 2 and is_reversed and isinstance(part, Outer) and not part.is_lookup:
            yield indices[0], Outer(part.right, part.left, len(source))
            return

        if isinstance(part, Outer):
            part = _shaped_as(form(part, self._units.blocks, self._dtype), tensor.shape)
        if is_view and tensor.is_contiguous():
            before = int(tensor.storage_offset() - source.storage_offset())
            after = source.numel() - tensor.numel() - before
            part = part.reshape(len(part), -1)
            part = functional.pad(part, (before, after)) if before or after else part
            yield indices[0], part.reshape(len(part), *source.shape)
            return
        by_unit = [
            torch.autograd.grad(tensor, sources, row, retain_graph=True, materialize_grads=True)
            for row in part.to(tensor.dtype)
        ]
        for index, rows in zip(indices, zip(*by_unit, strict=True), strict=True):
            yield index, torch.stack([row.to_dense() for row in rows])


def _shaped_as(formed: Tensor, shape: torch.Size) -> Tensor:
    if len(shape) >= 4:
        return formed.view(-1, shape[0], *shape[2:], shape[1]).movedim(-1, 2)
    return formed.view(-1, *shape)

"""Clip all units of a physical batch with one forward and one backward pass."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mixmin.privacy.clipping.gradients import Outer, UnitGradients
from mixmin.privacy.clipping.model_loss import Batch, ModelLoss, exact_products
from mixmin.privacy.clipping.probe import Probe
from mixmin.privacy.clipping.state import state_restored
from mixmin.privacy.clipping.total import ClippedTotal
from mixmin.privacy.clipping.tracer import Operand, Tap, Trace

# The rounding error that a squared norm may hold is added to it, to be on the safe side. Where that would be
# more than this share of it, the unit is left to autograd.
_MAX_MARGIN = 2**-13


@dataclass(frozen=True)
class _Block:
    """Neighbouring units with equally many records, whose rows are one [units, rows] view."""

    units: slice
    records: slice
    gradients: defaultdict[int, UnitGradients]


def add_in_one_pass(
    model_loss: ModelLoss, probe: Probe, batch: Batch, sizes: NDArray[np.intp], total: ClippedTotal
) -> Sequence[int] | None:
    """Add the clipped gradients of units that hold `sizes` records each, in that order.

    Returns the units that were left out because their norm could not be trusted; or None, with
    nothing added, if the pass differed from the probe.
    """
    collector = _Collector(model_loss, probe, sizes)
    keys = {key for key, _ in probe.layout}
    try:
        with state_restored(model_loss.model):
            trace = Trace(model_loss, batch, keys.__contains__, collector.on_backward)
            if not probe.admits(trace) or trace.backward(torch.from_numpy(np.repeat(1 / sizes, sizes))):
                return None
    except RuntimeError:  # Plain autograd raises a real error again.
        return None
    device = model_loss.device
    with torch.no_grad(), torch.autocast(device.type, enabled=False), exact_products(device):
        return _clip_and_add(collector.blocks, total, model_loss.dtype)


def _clip_and_add(blocks: list[_Block], total: ClippedTotal, dtype: torch.dtype) -> list[int]:
    squares = total.clip_norms.new_zeros(len(total.clip_norms), blocks[-1].units.stop)
    margin = torch.zeros_like(squares)
    for block in blocks:
        block_squares, block_margin = squares[:, block.units].unbind(), margin[:, block.units].unbind()
        for index, gradients in block.gradients.items():
            square, error = gradients.measure()
            block_squares[total.groups[index]].add_(square)
            if error is not None:
                block_margin[total.groups[index]].add_(error)

    precise = margin <= _MAX_MARGIN * torch.maximum(squares, total.clip_norms.square())
    trusted = (precise & (squares + margin).isfinite()).all(0)
    weights = total.weights(squares.clamp(min=0) + margin)
    # A denormal weight may round up to nearly twice its value.
    trusted &= (weights >= torch.finfo(dtype).tiny).all(0)
    weights = weights.to(dtype)
    left_out: list[int] = (~trusted).nonzero().flatten().tolist()

    for block in blocks:
        block_weights, kept = weights[:, block.units], trusted[block.units]
        some_left_out = bool(left_out) and not kept.all()
        by_group = (block_weights[:, kept] if some_left_out else block_weights).unbind()
        while block.gradients:
            index, gradients = block.gradients.popitem()
            if some_left_out:
                gradients.keep(kept)
            gradients.add_to(total.parts[index], by_group[total.groups[index]])
    return left_out


class _Collector:
    """Turns each tapped call's input and output gradient into per-unit gradients."""

    def __init__(self, model_loss: ModelLoss, probe: Probe, sizes: NDArray[np.intp]) -> None:
        self._parameters, self._dtype = model_loss.parameters, model_loss.dtype
        self._uses_to_come = Counter(index for (_, sources), _ in probe.layout for index in sources)
        firsts = [0, *(np.flatnonzero(np.diff(sizes)) + 1).tolist(), len(sizes)]
        starts = np.concatenate([[0], np.cumsum(sizes)])[firsts].tolist()
        empty = partial(UnitGradients, self._dtype)
        self.blocks = [
            _Block(slice(*units), slice(*records), defaultdict(empty))
            for units, records in zip(pairwise(firsts), pairwise(starts), strict=True)
        ]

    def on_backward(self, tap: Tap, inputs: Tensor | None, outputs: Tensor) -> None:
        outputs = outputs.to(self._dtype)
        if inputs is None:
            inputs = outputs
        elif inputs.is_floating_point():
            inputs = inputs.to(self._dtype)
        for block in self.blocks:
            rows = slice(block.records.start * tap.rows_per_record, block.records.stop * tap.rows_per_record)
            arguments = inputs[rows], outputs[rows], block.units.stop - block.units.start
            for operand, rule in tap.operands:
                for index, part in self._to_parameters(operand, rule(*arguments)):
                    block.gradients[index].add(part)
        # Norms are cheapest now, while the gradient is in the cache.
        self._uses_to_come.subtract(tap.key[1])
        with exact_products(outputs.device):
            for index in tap.key[1]:
                for block in self.blocks if self._uses_to_come[index] == 0 else ():
                    block.gradients[index].measure()

    def _to_parameters(self, operand: Operand, part: Tensor | Outer) -> Iterator[tuple[int, Tensor | Outer]]:
        """Carry the units' gradients from an operand back to the parameters that it was computed from."""
        tensor, indices = operand.tensor, sorted(operand.sources)
        sources = [self._parameters[index] for index in indices]
        source = sources[0]
        if tensor is source:
            yield indices[0], part
            return
        is_view = tensor._base is source and source.is_contiguous() and operand.is_intact
        is_whole_view = is_view and tensor.numel() == source.numel()
        is_reversed = (tensor.shape, tensor.stride()) == (source.shape[::-1], source.stride()[::-1])
        is_transpose = is_whole_view and source.ndim == 2 and is_reversed
        if is_transpose and isinstance(part, Outer) and not part.is_lookup:
            yield indices[0], Outer(part.right, part.left, len(source))
            return

        if isinstance(part, Outer):
            part = _formed_as(part.ready(self._dtype), tensor.shape)
        if is_whole_view and tensor.is_contiguous():
            yield indices[0], part.reshape(len(part), *source.shape)
            return
        by_unit = [
            torch.autograd.grad(tensor, sources, row, retain_graph=True, materialize_grads=True)
            for row in part.to(tensor.dtype)
        ]
        for index, rows in zip(indices, zip(*by_unit, strict=True), strict=True):
            yield index, torch.stack([row.to_dense() for row in rows])


def _formed_as(outer: Outer, shape: torch.Size) -> Tensor:
    if len(shape) >= 4:
        return outer.form().view(-1, shape[0], *shape[2:], shape[1]).movedim(-1, 2)
    return outer.form().view(-1, *shape)

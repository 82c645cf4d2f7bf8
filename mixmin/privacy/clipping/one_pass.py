"""Clip all units of a physical batch with one forward and one backward pass."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mixmin.privacy.clipping.gradients import Outer, UnitGradients
from mixmin.privacy.clipping.objective import Batch, Objective, exact_products
from mixmin.privacy.clipping.probe import Plan
from mixmin.privacy.clipping.state import state_restored
from mixmin.privacy.clipping.total import ClippedTotal
from mixmin.privacy.clipping.tracer import Operand, Tap, Trace

# The rounding error that a squared norm may hold is added to it, to be on the safe side. Where that would be
# more than this share of it, the unit is left to autograd.
_LARGEST_MARGIN = 2**-13


@dataclass(frozen=True)
class _Run:
    """Neighbouring units with equally many records, whose rows are one [units, rows] view."""

    units: slice
    records: slice
    gradients: defaultdict[int, UnitGradients]


def add_in_one_pass(
    objective: Objective, plan: Plan, batch: Batch, sizes: NDArray[np.intp], total: ClippedTotal
) -> Sequence[int] | None:
    """Add the clipped gradients of units that hold `sizes` records each, in that order.

    Returns the units that were left out because their norm could not be trusted; or None, with
    nothing added, if the pass did not go as planned.
    """
    collector = _Collector(objective, plan, sizes)
    keys = {key for key, _ in plan.layout}
    try:
        with state_restored(objective.model):
            trace = Trace(objective, batch, keys.__contains__, collector.listen)
            if not plan.admits(trace) or trace.backward(torch.from_numpy(np.repeat(1 / sizes, sizes))):
                return None
    except RuntimeError:  # An error of the model's own comes again, from plain autograd.
        return None
    with (
        torch.no_grad(),
        torch.autocast(objective.device.type, enabled=False),
        exact_products(objective.device),
    ):
        return _clip_and_add(collector.runs, total, objective.dtype)


def _clip_and_add(runs: list[_Run], total: ClippedTotal, dtype: torch.dtype) -> list[int]:
    squares = total.limits.new_zeros(len(total.limits), runs[-1].units.stop)
    margin = torch.zeros_like(squares)
    for run in runs:
        run_squares, run_margin = squares[:, run.units].unbind(), margin[:, run.units].unbind()
        for position, gradients in run.gradients.items():
            square, error = gradients.measure()
            run_squares[total.groups[position]].add_(square)
            if error is not None:
                run_margin[total.groups[position]].add_(error)

    precise = margin <= _LARGEST_MARGIN * torch.maximum(squares, total.limits.square())
    trusted = (precise & (squares + margin).isfinite()).all(0)
    weights = total.weights(squares.clamp(min=0) + margin)
    # A denormal weight may round up to nearly twice its value.
    trusted &= (weights >= torch.finfo(dtype).tiny).all(0)
    weights = weights.to(dtype)
    left_out: list[int] = (~trusted).nonzero().flatten().tolist()

    for run in runs:
        run_weights, kept = weights[:, run.units], trusted[run.units]
        some_left_out = bool(left_out) and not kept.all()
        by_group = (run_weights[:, kept] if some_left_out else run_weights).unbind()
        while run.gradients:
            position, gradients = run.gradients.popitem()
            if some_left_out:
                gradients.keep(kept)
            gradients.add_to(total.parts[position], by_group[total.groups[position]])
    return left_out


class _Collector:
    """Turns what each tap hears into its units' gradients."""

    def __init__(self, objective: Objective, plan: Plan, sizes: NDArray[np.intp]) -> None:
        self._parameters, dtype = objective.parameters, objective.dtype
        self._dtype = dtype
        self._uses_to_come = Counter(position for (_, sources), _ in plan.layout for position in sources)
        firsts = [0, *(np.flatnonzero(np.diff(sizes)) + 1).tolist(), len(sizes)]
        starts = np.concatenate([[0], np.cumsum(sizes)])[firsts].tolist()
        self.runs = [
            _Run(
                slice(*firsts[i : i + 2]),
                slice(*starts[i : i + 2]),
                defaultdict(lambda: UnitGradients(dtype)),
            )
            for i in range(len(firsts) - 1)
        ]

    def listen(self, tap: Tap, inputs: Tensor | None, outputs: Tensor) -> None:
        outputs = outputs.to(self._dtype)
        if inputs is None:
            inputs = outputs
        elif inputs.is_floating_point():
            inputs = inputs.to(self._dtype)
        for run in self.runs:
            rows = slice(run.records.start * tap.rows_per_record, run.records.stop * tap.rows_per_record)
            arguments = inputs[rows], outputs[rows], run.units.stop - run.units.start
            for operand, rule in tap.operands:
                for position, part in self._to_parameters(operand, rule(*arguments)):
                    run.gradients[position].add(part)
        # Norms are cheapest now, while the gradient is in the cache.
        self._uses_to_come.subtract(tap.key[1])
        with exact_products(outputs.device):
            for position in tap.key[1]:
                for run in self.runs if self._uses_to_come[position] == 0 else ():
                    run.gradients[position].measure()

    def _to_parameters(self, operand: Operand, part: Tensor | Outer) -> Iterator[tuple[int, Tensor | Outer]]:
        """Carry the units' gradients from an operand back to the parameters that it was computed from."""
        tensor, positions = operand.tensor, sorted(operand.sources)
        sources = [self._parameters[position] for position in positions]
        source = sources[0]
        if tensor is source:
            yield positions[0], part
            return
        is_whole_view = tensor._base is source and tensor.numel() == source.numel() and source.is_contiguous()
        is_whole_view = is_whole_view and operand.is_intact
        is_transpose = is_whole_view and source.ndim == 2 and _same_layout(tensor, source.T)
        if is_transpose and isinstance(part, Outer) and not part.is_lookup:
            yield positions[0], Outer(part.right, part.left, len(source))
            return

        if isinstance(part, Outer):
            part = _formed_as(part.ready(self._dtype), tensor.shape)
        if is_whole_view and tensor.is_contiguous():
            yield positions[0], part.reshape(len(part), *source.shape)
            return
        by_unit = [
            torch.autograd.grad(tensor, sources, row, retain_graph=True, materialize_grads=True)
            for row in part.to(tensor.dtype)
        ]
        for position, rows in zip(positions, zip(*by_unit, strict=True), strict=True):
            yield position, torch.stack([row.to_dense() for row in rows])


def _same_layout(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.stride()) == (second.shape, second.stride())


def _formed_as(outer: Outer, shape: torch.Size) -> Tensor:
    if len(shape) >= 4:
        return outer.form().view(-1, shape[0], *shape[2:], shape[1]).movedim(-1, 2)
    return outer.form().view(-1, *shape)

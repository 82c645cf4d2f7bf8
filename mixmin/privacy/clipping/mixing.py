"""Find out by experiment whether one record's output depends on another's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mixmin.privacy.clipping.objective import Batch, Objective, count_records, select

# Kernels round differently when a mask or the batch size sends them down another branch.
_TOLERANCE = 1e-4
_LOSS_FLOOR = 1e-6


def find_mixing(objective: Objective, batch: Batch) -> str | None:
    """Name the first layer that mixes the records of `batch`, which should be few and different.

    Each record is replaced in turn. A number that moves for two of them belongs to no one record, however
    the layer lays out its output. Layers are watched as well as losses, since a head of zeros hides all else.
    """
    num_records = count_records(batch)
    before: dict[tuple[str, int], Tensor] = {}
    losses = _watch(objective, batch, lambda call, output: before.__setitem__(call, output.clone()))
    moves = {call: torch.zeros_like(output, dtype=torch.uint8) for call, output in before.items()}

    def count_moves(call: tuple[str, int], output: Tensor) -> None:
        if call in before and before[call].shape == output.shape:
            moves[call] += _differs(before[call], output)

    losses_mix = False
    for replaced in range(num_records):
        records = list(range(num_records))
        records[replaced] = (replaced + 1) % num_records
        moved = _differs(losses, _watch(objective, select(batch, records), count_moves), _LOSS_FLOOR)
        moved[replaced] = False
        losses_mix |= bool(moved.any())

    for (name, _), count in moves.items():
        if (count > 1).any():
            layer = objective.model.get_submodule(name)
            return f"{name or 'the model'} ({type(layer).__name__})"
    if losses_mix or _depends_on_batch_size(objective, batch, losses):
        return f"the loss, or the model ({type(objective.model).__name__}),"
    return None


def _depends_on_batch_size(objective: Objective, batch: Batch, losses: Tensor) -> bool:
    with torch.no_grad(), objective.repeatable_randomness():
        repeats = []
        for _ in range(2):
            with objective.buffers_kept():
                repeats.append(objective.losses(select(batch, [0, 1]), full_precision=True))
    # With dropout on, another batch size draws other masks, and there is nothing to compare.
    return torch.equal(*repeats) and bool(_differs(losses[:2], repeats[0], _LOSS_FLOOR).any())


def _differs(before: Tensor, after: Tensor, floor: float = 0.0) -> Tensor:
    tolerance = max(_TOLERANCE, 4 * torch.finfo(before.dtype).eps)
    scale = before.abs().nan_to_num(0, 0, 0).max()
    return (after - before).abs() > tolerance * scale + floor


def _watch(objective: Objective, batch: Batch, see: Callable[[tuple[str, int], Tensor], None]) -> Tensor:
    """The losses. `see` gets every layer's output, under the layer's name and the number of the call."""
    calls: dict[str, int] = {}

    def hook(name: str, _module: object, _inputs: object, output: Any) -> None:
        calls[name] = calls.get(name, 0) + 1
        if isinstance(output, tuple | list) and output:
            output = output[0]
        if isinstance(output, Tensor) and output.is_floating_point() and output.numel():
            see((name, calls[name]), output)

    layers = [
        pair for pair in objective.model.named_modules() if not isinstance(pair[1], torch.jit.ScriptModule)
    ]
    handles = [layer.register_forward_hook(partial(hook, name)) for name, layer in layers]
    try:
        with torch.no_grad(), objective.repeatable_randomness(), objective.buffers_kept():
            return objective.losses(select(batch, list(range(count_records(batch)))), full_precision=True)
    finally:
        for handle in handles:
            handle.remove()

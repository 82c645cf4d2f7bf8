"""Find out by experiment whether one record's output depends on another's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mixmin.privacy.clipping.objective import Batch, Objective, count_records, exact_products, select
from mixmin.privacy.clipping.state import state_restored

# Kernels round differently when a mask or the batch size sends them down another branch.
_TOLERANCE = 1e-4
_LOSS_FLOOR = 1e-5
_GRADIENT_TOLERANCE = 1e-3
# A gradient that is zero in theory, as for the bias of attention keys, is all rounding error.
_SHARE_OF_WHOLE = 0.01


def probe_records(batch: Batch) -> list[int]:
    """Three records to experiment on: the first, one whose largest tensor differs from its, and the last."""
    largest = max(batch.values(), key=Tensor.numel)
    differing = (largest != largest[0]).reshape(len(largest), -1).any(1).nonzero().flatten().tolist()
    return [0, differing[(len(differing) - 1) // 2] if differing else 0, len(largest) - 1]


def find_mixing(objective: Objective, batch: Batch, *, rows_move: bool = False) -> str | None:
    """Name the first layer that mixes the records of `batch`.

    With `rows_move`, a layer's output may differ by its order alone, so only the loss can convict it.
    """
    chosen = probe_records(batch)
    records = select(batch, chosen)
    with exact_products(objective.device):
        found = _find_in_outputs(objective, records, rows_move) or _find_in_gradients(objective, records)
        return found or (_whole(objective) if _depends_on_batch_size(objective, batch, chosen[:2]) else None)


def _whole(objective: Objective) -> str:
    return f"the loss, or the model ({type(objective.model).__name__}),"


def _find_in_outputs(objective: Objective, records: Batch, rows_move: bool) -> str | None:
    """Each record is replaced in turn, and a number that moves for two of them belongs to no one record.

    That holds however a layer lays out its output. Layers are watched as well as losses, since a head of
    zeros hides all else.
    """
    num_records, tolerance = count_records(records), _tolerance(objective)
    before: dict[tuple[str, int], Tensor] = {}
    losses = _watch(objective, records, lambda call, output: before.__setitem__(call, output.clone()))
    moves = {call: torch.zeros_like(output, dtype=torch.uint8) for call, output in before.items()}

    def count_moves(call: tuple[str, int], output: Tensor) -> None:
        if call in before and before[call].shape == output.shape:
            scale = before[call].abs().nan_to_num(0, 0, 0).max()
            moves[call] += (output - before[call]).abs() > tolerance * scale

    losses_mix = False
    for replaced in range(num_records):
        order = list(range(num_records))
        order[replaced] = (replaced + 1) % num_records
        moved = _losses_differ(losses, _watch(objective, select(records, order), count_moves), tolerance)
        moved[replaced] = False
        losses_mix |= bool(moved.any())

    for (name, _), count in moves.items():
        if (count > 1).any() and (losses_mix or not rows_move):
            return f"{name or 'the model'} ({type(objective.model.get_submodule(name)).__name__})"
    return _whole(objective) if losses_mix else None


def _find_in_gradients(objective: Objective, records: Batch) -> str | None:
    """Behind a gate of zero, other records do not show in the output, but do in the gate's gradient."""
    norms = []
    for batch in records, select(records, [0] * count_records(records)):
        with objective.repeatable_randomness(), state_restored(objective.model):
            norms.append(_gradient_norms(objective, objective.losses(batch, full_precision=True)[0]))
    moved = _norms_differ(norms[0], norms[1], _tolerance(objective))
    return f"the layer of {objective.names[int(moved.nonzero()[-1])]}" if moved.any() else None


def is_repeatable(objective: Objective, batch: Batch) -> bool:
    """Whether a second pass gives the first one's gradient, with no state or generator put back between."""
    with objective.repeatable_randomness(), state_restored(objective.model):
        first, second = (_gradient_norms(objective, objective.losses(batch).sum()) for _ in range(2))
    return not _norms_differ(first, second, _tolerance(objective)).any()


def _gradient_norms(objective: Objective, loss: Tensor) -> Tensor:
    if not loss.requires_grad:
        return torch.zeros(len(objective.parameters))
    gradients = torch.autograd.grad(loss, objective.parameters, materialize_grads=True)
    return torch.stack([gradient.to_dense().to(objective.dtype).norm() for gradient in gradients])


def _norms_differ(before: Tensor, after: Tensor, tolerance: float) -> Tensor:
    scale = before + _SHARE_OF_WHOLE * before.norm()
    return torch.gt((after - before).abs(), max(_GRADIENT_TOLERANCE, tolerance) * scale)


def _depends_on_batch_size(objective: Objective, batch: Batch, chosen: list[int]) -> bool:
    def losses(records: Batch) -> Tensor:
        with state_restored(objective.model):
            return objective.losses(records, full_precision=True).detach()

    with objective.repeatable_randomness():
        few = select(batch, chosen if count_records(batch) > len(chosen) else chosen[:1])
        alone = losses(few)
        # With dropout on, another batch size draws other masks, and there is nothing to compare.
        if not torch.equal(alone, losses(few)):
            return False
        together = losses(batch)[chosen[: len(alone)]]
    return bool(_losses_differ(alone, together, _tolerance(objective)).any())


def _tolerance(objective: Objective) -> float:
    return max(_TOLERANCE, 4 * objective.rounding)


def _losses_differ(before: Tensor, after: Tensor, tolerance: float) -> Tensor:
    return ~torch.isclose(after, before, rtol=tolerance, atol=_LOSS_FLOOR, equal_nan=True)


def _watch(objective: Objective, batch: Batch, see: Callable[[tuple[str, int], Tensor], None]) -> Tensor:
    """The losses. `see` gets every layer's output, under the layer's name and the number of the call."""
    calls: dict[str, int] = {}

    def hook(name: str, _module: object, _inputs: object, output: Any) -> None:
        calls[name] = calls.get(name, 0) + 1
        if isinstance(output, tuple | list) and output:
            output = output[0]
        if not isinstance(output, Tensor) or torch._C._functorch.is_functorch_wrapped_tensor(output):
            return
        if output.layout == torch.strided and output.is_floating_point() and output.numel():
            see((name, calls[name]), output.detach())

    layers = [
        pair for pair in objective.model.named_modules() if not isinstance(pair[1], torch.jit.ScriptModule)
    ]
    handles = [layer.register_forward_hook(partial(hook, name)) for name, layer in layers]
    try:
        # Gradients stay on, since without them some layers take another branch.
        with objective.repeatable_randomness(), state_restored(objective.model):
            return objective.losses(batch, full_precision=True).detach()
    finally:
        for handle in handles:
            handle.remove()

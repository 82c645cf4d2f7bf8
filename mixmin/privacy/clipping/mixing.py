"""Find out by experiment whether one record's output depends on another's."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from mixmin.privacy.clipping.kernels import exact_products
from mixmin.privacy.clipping.model_loss import Batch, ModelLoss, count_records, select
from mixmin.privacy.clipping.state import state_restored

# Kernels round differently when a mask or the batch size sends them down another branch.
_TOLERANCE = 1e-4
_LOSS_FLOOR = 1e-5
_GRADIENT_TOLERANCE = 1e-3
# Of the whole norm: a gradient that is zero in theory, as for attention keys' bias, is all rounding error.
_NORM_FLOOR = 0.01


def probe_records(batch: Batch) -> list[int]:
    """Three records to experiment on: the first, one whose largest tensor differs from its, and the last."""
    largest = max(batch.values(), key=Tensor.numel)
    differing = (largest != largest[0]).reshape(len(largest), -1).any(1).nonzero().flatten().tolist()
    return [0, differing[(len(differing) - 1) // 2] if differing else 0, len(largest) - 1]


def find_mixing(model_loss: ModelLoss, batch: Batch, *, reorders: bool = False) -> str | None:
    """Name the first layer that mixes the records of `batch`.

    With `reorders`, a layer's output may differ in its order alone, so the losses must differ too.
    """
    chosen = probe_records(batch)
    records = select(batch, chosen)
    with exact_products(model_loss.device):
        layer, losses_mix = _find_in_outputs(model_loss, records)
        if layer and (losses_mix or not reorders):
            return layer
        if not losses_mix and (layer := _find_in_gradients(model_loss, records)):
            return layer
        if losses_mix or _depends_on_batch_size(model_loss, batch, chosen[:2]):
            return f"the loss, or the model ({type(model_loss.model).__name__}),"
    return None


def _find_in_outputs(model_loss: ModelLoss, records: Batch) -> tuple[str | None, bool]:
    """The first layer with an output that changes with two different records, and whether the losses mix.

    That test holds however a layer lays out its output. The losses alone would not do, since under a head of
    zeros they depend on no input.
    """
    num_records, tolerance = count_records(records), _tolerance(model_loss)
    losses, outputs = _losses_and_outputs(model_loss, records)
    changes = {call: torch.zeros_like(output, dtype=torch.uint8) for call, output in outputs.items()}
    losses_mix = False
    for replaced in range(num_records):
        order = list(range(num_records))
        order[replaced] = (replaced + 1) % num_records
        new_losses, new_outputs = _losses_and_outputs(model_loss, select(records, order))
        for call, output in outputs.items():
            if call in new_outputs and new_outputs[call].shape == output.shape:
                scale = output.abs().nan_to_num(0, 0, 0).max()
                changes[call] += (new_outputs[call] - output).abs() > tolerance * scale
        moved = _losses_differ(losses, new_losses, tolerance)
        moved[replaced] = False
        losses_mix |= bool(moved.any())
    return next((layer for (layer, _), count in changes.items() if (count > 1).any()), None), losses_mix


def _find_in_gradients(model_loss: ModelLoss, records: Batch) -> str | None:
    """Mixing that is multiplied by a parameter of zero shows in that parameter's gradient alone."""
    norms = []
    for batch in records, select(records, [0] * count_records(records)):
        with model_loss.dry_run():
            norms.append(_gradient_norms(model_loss, model_loss.losses(batch, full_precision=True)[0]))
    moved = _norms_differ(norms[0], norms[1], _tolerance(model_loss))
    return f"the layer of {model_loss.names[int(moved.nonzero()[-1])]}" if moved.any() else None


def is_repeatable(model_loss: ModelLoss, batch: Batch) -> bool:
    """Whether a second pass gives the first one's gradient, with no state or generator put back between."""
    with model_loss.dry_run():
        first, second = (_gradient_norms(model_loss, model_loss.losses(batch).sum()) for _ in range(2))
    return not _norms_differ(first, second, _tolerance(model_loss)).any()


def _gradient_norms(model_loss: ModelLoss, loss: Tensor) -> Tensor:
    norms = torch.zeros(len(model_loss.parameters), dtype=model_loss.dtype)
    for index, gradient in model_loss.gradients(loss).items():
        norms[index] = float(gradient.norm())
    return norms


def _norms_differ(before: Tensor, after: Tensor, tolerance: float) -> Tensor:
    scale = before + _NORM_FLOOR * before.norm()
    return torch.gt((after - before).abs(), max(_GRADIENT_TOLERANCE, tolerance) * scale)


def _depends_on_batch_size(model_loss: ModelLoss, batch: Batch, chosen: list[int]) -> bool:
    def losses(records: Batch) -> Tensor:
        with state_restored(model_loss.model):
            return model_loss.losses(records, full_precision=True).detach()

    with model_loss.dry_run():
        few = select(batch, chosen if count_records(batch) > len(chosen) else chosen[:1])
        alone = losses(few)
        # With dropout on, another batch size draws other masks, and there is nothing to compare.
        if not torch.equal(alone, losses(few)):
            return False
        together = losses(batch)[chosen[: len(alone)]]
    return bool(_losses_differ(alone, together, _tolerance(model_loss)).any())


def _tolerance(model_loss: ModelLoss) -> float:
    return max(_TOLERANCE, 4 * model_loss.rounding)


def _losses_differ(before: Tensor, after: Tensor, tolerance: float) -> Tensor:
    return ~torch.isclose(after, before, rtol=tolerance, atol=_LOSS_FLOOR, equal_nan=True)


def _losses_and_outputs(model_loss: ModelLoss, batch: Batch) -> tuple[Tensor, dict[tuple[str, int], Tensor]]:
    """The outputs are every layer's, under its name and the number of the call."""
    calls: Counter[str] = Counter()
    outputs = {}

    def record(name: str, layer: nn.Module, _inputs: object, output: object) -> None:
        calls[name] += 1
        if isinstance(output, tuple | list) and output:
            output = output[0]
        if not isinstance(output, Tensor) or torch._C._functorch.is_functorch_wrapped_tensor(output):
            return
        if output.layout == torch.strided and output.is_floating_point() and output.numel():
            outputs[f"{name or 'the model'} ({type(layer).__name__})", calls[name]] = output.detach().clone()

    with ExitStack() as hooks, model_loss.dry_run():
        for name, layer in model_loss.model.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        # Gradients stay on, since without them some layers take another branch.
        return model_loss.losses(batch, full_precision=True).detach(), outputs

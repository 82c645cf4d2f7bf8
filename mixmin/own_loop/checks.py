"""What is tried on a caller's model before anything is charged, and watched between the steps."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from mixmin.errors import InputError, PrivacyRefusal, explained
from mixmin.own_loop.data import concatenate, form_of
from mixmin.privacy.clipping import Batch, Loss, check_model
from mixmin.privacy.clipping.model_loss import ModelLoss, count_records, select
from mixmin.privacy.clipping.state import parameters_unchanged, refuse_batch_statistics, state_restored
from mixmin.privacy.dp_sgd import UnitExamples

_UNITS_TRIED, _RECORDS_CHECKED = 64, 4


@contextmanager
def dropout_off(model: nn.Module) -> Iterator[None]:
    """Dropout draws from torch's generator, which is no secret, so one unit would shift the others' masks.

    It sets the flags itself, since a model's own `train` may do more, such as merging an adapter.
    """
    training = [layer for layer in model.modules() if layer.training]
    for layer in training:
        # cuDNN has no backward pass for a recurrent layer in eval() mode.
        layer.training = isinstance(layer, nn.RNNBase) and not layer.dropout
    try:
        yield
    finally:
        for layer in training:
            layer.training = True


@contextmanager
def only_noisy_updates(model: nn.Module) -> Iterator[None]:
    """For the caller's turn between two steps, in which habits of a plain loop could put records into the
    model without noise: `backward()`, and a forward pass that updates running statistics."""
    saved = {
        name: (buffer, buffer.clone())
        for name, buffer in model.state_dict(keep_vars=True).items()
        if isinstance(buffer, torch.Tensor) and not isinstance(buffer, nn.Parameter)
    }
    # A node lives only while it is held, and runs when .grad is written.
    nodes = [get_gradient_edge(one).node for one in model.parameters() if one.requires_grad]
    try:
        with ExitStack() as hooks:
            for node in nodes:
                hooks.enter_context(node.register_prehook(_refuse_backward))
            yield
    finally:
        moved = [name for name, (now, old) in saved.items() if not now.nan_to_num().equal(old.nan_to_num())]
        for name in moved:
            saved[name][0].data = saved[name][1]
    if moved:
        raise PrivacyRefusal(
            f"the buffer {moved[0]} changed inside the loop, and would be released without noise. It has "
            "been put back; call model.eval() before a forward pass of your own"
        )


def _refuse_backward(_: object) -> None:
    raise PrivacyRefusal(
        "backward() would add a gradient without noise to the one that DPSGD has left in .grad. Only call "
        "optimizer.step(); put a penalty on the weights into the optimizer's weight_decay"
    )


def require_no_gradient_hooks(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter._backward_hooks:
            raise PrivacyRefusal(
                f"{name} has a hook on its gradient, as from wandb.watch, which would see it without noise; "
                "remove the hook, and read .grad instead"
            )


def require_fit(model: nn.Module, loss: Loss, examples: UnitExamples) -> Batch:
    """There are no public records here, so a few private ones serve, and are returned."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if any(
        isinstance(layer, nn.parallel.DistributedDataParallel | nn.DataParallel) for layer in model.modules()
    ):
        raise InputError("pass the model's .module: under torchrun the ranks' gradients are summed for you")
    refuse_batch_statistics(model)
    require_no_gradient_hooks(model)
    with explained("the model and the loss fail on a few records"), dropout_off(model):
        records = _some_records(ModelLoss(model, loss), examples)
        check_model(model, loss, records)
    return records


def _some_records(model_loss: ModelLoss, examples: UnitExamples) -> Batch:
    """Of one shape, and with a finite loss, since any other record counts as zero and stops nothing."""
    found: dict[Hashable, list[Batch]] = {}
    places = np.unique(np.linspace(0, len(examples.owners) - 1, _UNITS_TRIED).astype(np.int64))
    with parameters_unchanged(model_loss.model), model_loss.dry_run():
        for place in np.random.default_rng(0).permutation(places):
            ((_, load),) = examples.parts(
                np.array([place]), np.full((1, examples.num_draws), 1 / (place + 2))
            )
            record = {name: value.to(model_loss.device) for name, value in load(np.array([0])).items()}
            with torch.no_grad(), state_restored(model_loss.model):
                is_finite = model_loss.losses(record).isfinite().all()
            if is_finite:
                found.setdefault(form_of(record), []).append(record)
            if any(len(records) == _RECORDS_CHECKED for records in found.values()):
                break
    if not found:
        raise InputError("the loss is not finite on any of the records that were tried")
    batch = concatenate(max(found.values(), key=len))
    return batch if count_records(batch) > 1 else select(batch, [0, 0])

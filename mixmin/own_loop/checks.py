"""What is tried on a caller's model before anything is charged, and watched between the steps."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from mixmin.errors import InputError, PrivacyRefusal, explained
from mixmin.own_loop.collated import CallersLoss, SplitLoss
from mixmin.own_loop.data import Reading, concatenate, form_of
from mixmin.privacy.clipping import Batch, ModelCheck, check_model
from mixmin.privacy.clipping.check import refuse_coupling, with_varied_labels
from mixmin.privacy.clipping.dropout import WithoutDropout
from mixmin.privacy.clipping.model_loss import ModelLoss
from mixmin.privacy.clipping.precision import full_precision
from mixmin.privacy.clipping.state import parameters_unchanged, refuse_batch_statistics
from mixmin.privacy.dp_sgd import UnitExamples

_AGREEMENT, _AGREEMENT_OF_TOKENS = 0.999, 0.3
"""Cosines."""
_UNITS_TRIED, _RECORDS_CHECKED = 64, 4


class Buffers:
    """A copy of the model's. A forward pass of the caller's may put records into them, without noise."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._saved = {name: buffer.clone() for name, buffer in self._now().items()}

    def put_back(self) -> list[str]:
        """Returns the names of those that had changed. The model may have been moved or cast since."""
        now = self._now()
        moved = [
            name
            for name, old in self._saved.items()
            if name in now and not now[name].nan_to_num().equal(old.to(now[name]).nan_to_num())
        ]
        for name in moved:
            now[name].data = self._saved[name].to(now[name], copy=True)
        return moved

    def require_unchanged(self, when: str) -> None:
        if moved := self.put_back():
            raise PrivacyRefusal(
                f"the buffer {moved[0]} changed {when}, and would be released without noise. It has been put "
                "back, so save the model again; call model.eval() before a forward pass of your own"
            )

    def _now(self) -> dict[str, torch.Tensor]:
        return {
            name: buffer
            for name, buffer in self._model.state_dict(keep_vars=True).items()
            if isinstance(buffer, torch.Tensor) and not isinstance(buffer, nn.Parameter)
        }


@contextmanager
def only_noisy_updates(model: nn.Module, buffers: Buffers) -> Iterator[None]:
    """For the caller's turn between two steps, in which habits of a plain loop could put records into the
    model without noise: `backward()`, and a forward pass that updates running statistics."""
    # A node lives only while it is held, and runs when .grad is written.
    nodes = [get_gradient_edge(one).node for one in model.parameters() if one.requires_grad]
    with ExitStack() as hooks:
        for node in nodes:
            hooks.enter_context(node.register_prehook(_refuse_backward))
        yield
    buffers.require_unchanged("inside the loop")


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


def require_trainable(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if any(
        isinstance(layer, nn.parallel.DistributedDataParallel | nn.DataParallel) for layer in model.modules()
    ):
        raise InputError("pass the model's .module: under torchrun the ranks' gradients are summed for you")
    for name, parameter in model.named_parameters():
        if parameter.is_mps:
            raise InputError("Apple's mps has no double precision, which the norms need; train on the CPU")
        if parameter.requires_grad and parameter.dtype == torch.float16:
            raise InputError(
                f"{name} is in float16, where an optimizer's small numbers become 0. Call model.float(), or "
                "load it with dtype=torch.float32, and ask for bf16 precision if you want the speed"
            )
    refuse_batch_statistics(model)
    require_no_gradient_hooks(model)


def first_that_fits(model: nn.Module, readings: Iterator[Reading]) -> tuple[Reading, Batch, ModelCheck]:
    """There are no public records here, so a few private ones serve, and are returned."""
    faults = []
    for reading in readings:
        try:
            with explained("the model and the loss fail on a few records"):
                model_loss = ModelLoss(model, reading.loss)
                records = _some_records(model_loss, reading.examples)
                check = check_model(model, reading.loss, records)
                _require_same_alone(model, reading)
                _require_mean_of_records(model, reading, records)
            return reading, records, check
        except InputError as fault:
            faults.append(fault)
    raise faults[0]


def _losses(model_loss: ModelLoss, batch: Batch) -> torch.Tensor:
    on_device = {name: value.to(model_loss.device) for name, value in batch.items()}
    with torch.enable_grad(), full_precision(model_loss.device), model_loss.isolated():
        return WithoutDropout().forward(model_loss.losses, on_device).detach()


def _some_records(model_loss: ModelLoss, examples: UnitExamples) -> Batch:
    """Of one shape, and with a finite loss, since any other record counts as zero and stops nothing."""
    found: dict[Hashable, list[Batch]] = {}
    places = np.unique(np.linspace(0, len(examples.owners) - 1, _UNITS_TRIED).astype(np.int64))
    with parameters_unchanged(model_loss.model):
        # The first gave the batches their form.
        for place in [0, *np.random.default_rng(0).permutation(places[1:])]:
            ((_, load),) = examples.parts(
                np.array([place]), np.full((1, examples.num_draws), 1 / (place + 2))
            )
            if _losses(model_loss, record := load(np.array([0]))).isfinite().all():
                found.setdefault(form_of(record), []).append(record)
            if any(len(records) == _RECORDS_CHECKED for records in found.values()):
                break
    if not found:
        raise InputError(
            "the loss is not finite on any of the records that were tried, each by itself. A loss that "
            "compares records with each other cannot be trained"
        )
    return concatenate(max(found.values(), key=len))


def _require_mean_of_records(model: nn.Module, reading: Reading, records: Batch) -> None:
    """A loss that was written for a batch must point the same way when each record has it alone.

    A mean over tokens weighs records by their lengths, and only has to agree roughly.
    """
    if not isinstance(split := reading.loss.loss, SplitLoss):
        return
    has_tokens = []

    def of_batch(own: nn.Module, batch: Any) -> torch.Tensor:
        has_tokens.append(isinstance(labels := batch.get("labels"), torch.Tensor) and labels[0].numel() > 1)
        return split.of_batch(own, batch)

    def gradient(loss: CallersLoss, batch: Batch) -> torch.Tensor:
        model_loss, mode = ModelLoss(model, loss), WithoutDropout()
        on_device = {name: value.to(model_loss.device) for name, value in batch.items()}
        with torch.enable_grad(), full_precision(model_loss.device), model_loss.isolated():
            losses = mode.forward(partial(loss, model), on_device)
            found = model_loss.gradients(mode, losses, torch.ones(len(losses)))
        return torch.cat([torch.zeros(0), *(part.flatten().cpu() for part in found.values())])

    varied = with_varied_labels(records, _RECORDS_CHECKED + 1)
    # Other labels may be out of range, and packed records give no loss of their own.
    with suppress(IndexError, RuntimeError, ValueError):
        together, alone = (varied, varied) if reading.loss.tree else reading.together() or ({}, {})
        if not together:
            return
        written, trained = (
            gradient(CallersLoss(of_batch, reading.loss.tree), together),
            gradient(reading.loss, alone),
        )
        least = _AGREEMENT_OF_TOKENS if any(has_tokens) else _AGREEMENT
        if written.any() and torch.cosine_similarity(written, trained, dim=0) < least:
            raise refuse_coupling("the model's own loss", "it is not the mean of each record's")


def _require_same_alone(model: nn.Module, reading: Reading) -> None:
    """Records that go as bytes are never in one batch, so the check has not seen them together."""
    if (few := reading.together()) is None:
        return
    together, alone = few
    try:
        joint = _losses(ModelLoss(model, lambda own, _: reading.loss(own, together)), alone)
    except ValueError:  # As where the records are packed into one.
        return
    if not torch.allclose(joint, _losses(ModelLoss(model, reading.loss), alone), 0.05, 1e-4, equal_nan=True):
        raise refuse_coupling("the loss, or the model,", "it differs in a batch")

"""A model with its loss."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from mixmin.privacy.clipping.kernels import sound_backward
from mixmin.privacy.clipping.state import refuse_batch_statistics, state_restored
from mixmin.privacy.clipping.transfer import send

Batch = dict[str, Tensor]
"""Tensors whose first dimension is the records."""

Loss = Callable[[nn.Module, Batch], Tensor]
"""Gives one loss a record."""


def count_records(batch: Batch) -> int:
    """The first dimension, which all tensors of a batch must share."""
    if not hasattr(batch, "items") or not batch:
        raise ValueError("batch must be a dict with at least one tensor")
    for name, value in batch.items():
        if not isinstance(value, Tensor) or value.ndim == 0:
            raise ValueError(f"batch[{name!r}] must be a tensor with the records as its first dimension")
    lengths = {name: len(value) for name, value in batch.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the tensors of a batch must hold the same number of records, not {lengths}")
    return next(iter(lengths.values()))


def select(batch: Batch, records: slice | list[int] | Tensor) -> Batch:
    """Some records of a batch."""
    if isinstance(records, Tensor):
        return {name: value[send(records, value.device)] for name, value in batch.items()}
    return {name: value[records] for name, value in batch.items()}


class ModelLoss:
    """The loss of each record, as a function of the trained parameters."""

    def __init__(self, model: nn.Module, loss: Loss, *, autocast: bool = False) -> None:
        trainable = {name: value for name, value in model.named_parameters() if value.requires_grad}
        if not trainable:
            raise ValueError("the model has no parameter that requires a gradient")
        for name, parameter in trainable.items():
            if parameter.is_complex():
                raise ValueError(f"the parameter {name} is complex; hold it as torch.view_as_real gives it")
        self.model, self.loss, self.autocast = model, loss, autocast
        self.names = list(trainable)
        self.parameters: list[Tensor] = list(trainable.values())
        self.device = self.parameters[0].device
        double = any(parameter.dtype == torch.float64 for parameter in self.parameters)
        self.dtype = torch.float64 if double else torch.float32
        """The type of norms and sums."""

    @property
    def rounding(self) -> float:
        """The relative error of one operation in a pass with `full_precision`."""
        dtypes = {parameter.dtype for parameter in self.model.parameters() if parameter.is_floating_point()}
        if torch.is_autocast_enabled(self.device.type):  # The caller's own, which the model may need.
            dtypes.add(torch.get_autocast_dtype(self.device.type))
        return max(torch.finfo(dtype).eps for dtype in dtypes)

    def losses(self, batch: Batch, *, full_precision: bool = False) -> Tensor:
        """One forward pass, on a copy of the batch, since a model or a loss may write to what it is given."""
        num_records = len(next(iter(batch.values())))
        batch = {name: value.clone() for name, value in batch.items()}
        with ExitStack() as settings:
            if self.autocast and not full_precision:
                settings.enter_context(torch.autocast(self.device.type, torch.bfloat16))
            # A compiler would run again for every tap and unit size. Unless it is loaded, there is none.
            if "torch._dynamo" in sys.modules:
                settings.enter_context(torch.compiler.set_stance("force_eager"))
            try:
                losses = self.loss(self.model, batch)
            except ValueError as error:
                if "more than 1 value per channel" in str(error):  # BatchNorm was shown one record.
                    refuse_batch_statistics(self.model)
                raise
        if not isinstance(losses, Tensor) or losses.shape != (num_records,):
            found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise ValueError(f"loss must return one value a record (use reduction='none'), not {found}")
        return losses

    def gradients(self, loss: Tensor, *, retain_graph: bool = False) -> dict[int, Tensor]:
        """By plain autograd, under the index of each parameter that `loss` depends on."""
        if not loss.requires_grad:
            return {}
        with sound_backward(loss):
            found = torch.autograd.grad(loss, self.parameters, retain_graph=retain_graph, allow_unused=True)
        return {index: part.to_dense().to(self.dtype) for index, part in enumerate(found) if part is not None}

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """Restore the model's state and torch's generators, so that the next pass draws the same masks."""
        devices = [] if self.device.type == "cpu" else [self.device]
        device_type = self.device.type if devices else "cuda"
        with torch.random.fork_rng(devices, device_type=device_type), state_restored(self.model):
            yield

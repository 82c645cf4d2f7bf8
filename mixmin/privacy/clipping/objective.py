"""A model with its loss, run so that no pass leaves a trace for the next one to read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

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
    return {name: value[records] for name, value in batch.items()}


class Objective:
    """What is differentiated, and with respect to what."""

    def __init__(self, model: nn.Module, loss: Loss, *, autocast: bool = False) -> None:
        trainable = {name: value for name, value in model.named_parameters() if value.requires_grad}
        if not trainable:
            raise ValueError("the model has no parameter that requires a gradient")
        self.model, self.loss, self.autocast = model, loss, autocast
        self.names = list(trainable)
        self.parameters: list[Tensor] = list(trainable.values())
        self.device = self.parameters[0].device
        double = any(parameter.dtype == torch.float64 for parameter in self.parameters)
        self.dtype = torch.float64 if double else torch.float32
        """The type of norms and sums."""

    def losses(self, batch: Batch, *, full_precision: bool = False) -> Tensor:
        """One forward pass."""
        num_records = len(next(iter(batch.values())))
        if self.autocast and not full_precision:
            with torch.autocast(self.device.type, torch.bfloat16):
                losses = self.loss(self.model, batch)
        else:
            losses = self.loss(self.model, batch)
        if not isinstance(losses, Tensor) or losses.shape != (num_records,):
            found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise ValueError(f"loss must return one value a record (use reduction='none'), not {found}")
        return losses

    @contextmanager
    def buffers_kept(self) -> Iterator[list[tuple[str, Tensor]]]:
        """Put every buffer back afterwards, whether it was written to or replaced. Yields their values."""
        tables = [(prefix, module._buffers) for prefix, module in self.model.named_modules()]
        originals = [(prefix, table, dict(table)) for prefix, table in tables]
        values = [
            (f"{prefix}.{name}".lstrip("."), buffer, buffer.detach().clone())
            for prefix, _, table in originals
            for name, buffer in table.items()
            if buffer is not None
        ]
        try:
            yield [(name, value) for name, _, value in values]
        finally:
            for _, table, original in originals:
                table.clear()
                table.update(original)
            # Version counters cannot tell which have changed: batch_norm updates statistics without them.
            for _, buffer, value in values:
                if buffer.is_contiguous() and buffer.shape == value.shape:
                    buffer.data.copy_(value)
                else:
                    buffer.data = value

    @contextmanager
    def repeatable_randomness(self) -> Iterator[None]:
        """Leave torch's generators as they were, so that the next pass draws the same dropout masks."""
        devices = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(devices, device_type=self.device.type if devices else "cuda"):
            yield

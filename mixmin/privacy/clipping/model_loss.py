"""A model with its loss."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from mixmin.privacy.clipping.dropout import WithoutDropout, generators_restored, hold_layers
from mixmin.privacy.clipping.kernels import sound_backward
from mixmin.privacy.clipping.precision import autocast
from mixmin.privacy.clipping.state import state_restored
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
        return {name: value.index_select(0, send(records, value.device)) for name, value in batch.items()}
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
        """The relative error of one operation on the parameters as they are stored."""
        dtypes = {parameter.dtype for parameter in self.model.parameters() if parameter.is_floating_point()}
        return max(torch.finfo(dtype).eps for dtype in dtypes)

    def isolated(self) -> AbstractContextManager[None]:
        return isolated(self.model, self.device)

    def losses(self, batch: Batch) -> Tensor:
        """One forward pass, on a copy of the batch, since a model or a loss may write to what it is given."""
        num_records = len(next(iter(batch.values())))
        batch = {name: value.clone() for name, value in batch.items()}
        with autocast(self.device, enabled=self.autocast):
            losses = self.loss(self.model, batch)
        if not isinstance(losses, Tensor) or losses.shape != (num_records,):
            found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise ValueError(f"loss must return one value a record (use reduction='none'), not {found}")
        return losses

    def gradients(
        self,
        mode: WithoutDropout,
        losses: Tensor,
        weights: Tensor,
        *others: Tensor,
        retain_graph: bool = False,
    ) -> dict[int, Tensor]:
        """Of the weighted `losses` of that pass by autograd, under the index of each parameter that it
        reaches. It also runs all that leads to `others`."""
        if not losses.requires_grad:
            return {}
        weights = send(weights.to(losses.dtype), losses.device)
        # Given tensors in place of edges, `grad` would be a call of the mode's, within which that is off.
        start, *wanted = map(get_gradient_edge, [losses, *self.parameters, *others])
        with sound_backward(losses):
            found = mode.backward(
                lambda: torch.autograd.grad([start], wanted, [weights], retain_graph, allow_unused=True)
            )
        reached = enumerate(found[: len(self.parameters)])
        return {index: part.to_dense().to(self.dtype) for index, part in reached if part is not None}


@contextmanager
def isolated(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Around each pass over private records, with its backward pass, so that it has no bearing on the
    next."""
    with ExitStack() as undo:
        undo.enter_context(state_restored(model))
        undo.enter_context(generators_restored(device))
        # Compiled code cannot be followed. Unless the compiler is loaded, there is none.
        if "torch._dynamo" in sys.modules:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        hold_layers(model)
        yield

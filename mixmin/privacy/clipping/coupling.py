"""Find where a model or a loss, run on a plain batch, makes one record depend on others.

The guarantee does not rest on this, since records are always computed apart. But such a loss would then be
another than its author wrote: alone, a patient is in nobody's risk set. So the records' axis is followed
through the operations, where a rare value hides nothing. The axis is known by its length, a prime that
divides no other.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from mixmin.privacy.clipping.apart import tensors_in
from mixmin.privacy.clipping.model_loss import Batch

_ALONG_AN_AXIS = {"cumsum", "cumprod", "logcumsumexp", "cummax", "cummin", "_softmax", "_log_softmax", "roll"}
_LOOKUPS = {"index", "index_select", "gather", "embedding", "take", "searchsorted", "nll_loss_forward"}
_SPREADING = {"expand", "repeat", "where", "masked_fill", "binary_cross_entropy_with_logits"}
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
"""With the place of the first factor."""

REMEMBERED = "a tensor that is kept from an earlier batch"


@dataclass(frozen=True)
class _Mark:
    """Of memory that holds values of records."""

    number: int
    """Of the pass that wrote it."""
    coupling: tuple[str, str] | None = None
    """The layer and the operation in which records first met."""


class Follower(TorchDispatchMode):
    """Follows the records' values through several passes of one model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model, self._marks, self._number, self._count = model, WeakIdKeyDictionary(), 0, 1
        self._layers = ["the loss"]
        self.lengths: set[int] = set()
        """Of all axes in the passes over one record."""
        self.rounding = 0.0
        """The relative error of the coarsest operation on records."""
        self.drawing: str | None = None
        """The first layer in which one of torch's generators was asked."""

    @contextmanager
    def following(self, batch: Batch) -> Iterator[None]:
        self._number, self._count = self._number + 1, len(next(iter(batch.values())))
        for value in batch.values():
            self._marks[_memory(value)] = _Mark(self._number)
        with ExitStack() as hooks:
            for name, layer in self._model.named_modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    named = f"{name or 'the model'} ({type(layer).__name__})"
                    hooks.enter_context(
                        layer.register_forward_pre_hook(lambda *_, own=named: self._enter(own))
                    )
                    hooks.enter_context(layer.register_forward_hook(self._leave, always_call=True))
            with self:
                yield

    def coupling_in(self, tensor: Tensor) -> tuple[str, str] | None:
        mark: _Mark | None = self._marks.get(_memory(tensor))
        return mark.coupling if mark else None

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__.rstrip("_")
        inputs, outputs = list(tensors_in([*args, *(kwargs or {}).values()])), list(tensors_in([result]))
        if self._count == 1:
            self.lengths.update(length for tensor in inputs + outputs for length in tensor.shape)
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            self.drawing = self.drawing or self._layers[-1]
        private = [tensor for tensor in inputs if _memory(tensor) in self._marks]
        if not private or not outputs or name.startswith("new_") or name.endswith("_like"):
            return result
        marks = [self._marks[_memory(tensor)] for tensor in private]
        coupling = next((mark.coupling for mark in marks if mark.coupling), None)
        if any(mark.number != self._number for mark in marks):
            coupling = self._layers[-1], REMEMBERED
        elif coupling is None and self._count > 1 and self._couples(func, name, args, private, outputs[0]):
            coupling = self._layers[-1], name.strip("_")
        for tensor in outputs:
            self._marks[_memory(tensor)] = _Mark(self._number, coupling)
            if tensor.is_floating_point():
                self.rounding = max(self.rounding, torch.finfo(tensor.dtype).eps)
        return result

    def _couples(
        self, func: Any, name: str, args: Sequence[Any], private: list[Tensor], output: Tensor
    ) -> bool:
        axes = self._axes(output)
        if not axes:
            return False
        if len(axes) > 1:
            return True
        if torch.Tag.pointwise in func.tags or name in _SPREADING:
            return any(-axes[0] > one.ndim or one.shape[axes[0]] == 1 for one in private)
        if name == "embedding" and any(args[3:4]):  # Its gradient is scaled by counts in the batch.
            return True
        if name in _LOOKUPS:
            return any(not self._axes(one) for one in private if name != "index" or one is args[0])
        if name in _PRODUCTS:
            first, second = args[_PRODUCTS[name] :][:2]
            shared = {-2: second, -1: second if second.ndim == 1 else first}.get(axes[0])
            return any(one is shared for one in private)
        if name in _ALONG_AN_AXIS:
            along = args[2:3] if name == "roll" else args[1:2]
            return any(
                axis % output.ndim - output.ndim in axes for axis in torch.tensor(along).flatten().tolist()
            )
        if "batch_norm" in name:
            return axes[0] == -output.ndim and any(value is True for value in args)
        return "attention" in name and axes[0] == -2

    def _axes(self, tensor: Tensor) -> list[int]:
        """Counted from the last, as broadcasting does."""
        return [
            at - tensor.ndim for at, length in enumerate(tensor.shape) if length and not length % self._count
        ]

    def _enter(self, layer: str) -> None:
        self._layers.append(layer)

    def _leave(self, *_: object) -> None:
        self._layers.pop()


def _memory(tensor: Tensor) -> object:
    """What a tensor shares with its views."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor

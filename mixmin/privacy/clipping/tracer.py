"""Watch a forward pass for the calls in which parameters meet records, and tap their gradients.

A tap is a backward hook on one call of a torch function. The call runs on detached operands, so autograd
computes no weight gradient for it, and a parameter that autograd still reaches has a use that no rule covers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mixmin.privacy.clipping.model_loss import Batch, ModelLoss
from mixmin.privacy.clipping.rules import OUT_OF_PLACE, Function, GradSampler, Site, find_site

SiteKey = tuple[Function, frozenset[int]]
"""A function, and the indices of the parameters behind its operands."""

# After one of these, which row is whose may depend on the data, and a probe of a few records cannot tell.
_REORDERING = frozenset(
    getattr(owner, name)
    for owner in (torch, Tensor)
    for names in ("argsort msort sort topk unique randperm", "argwhere masked_select nonzero numpy tolist")
    for name in names.split()
    if hasattr(owner, name)
)
# A loss that holds a gradient depends on the weights through the backward pass too, where they are detached.
_DIFFERENTIATING = frozenset([torch.autograd.grad, torch.autograd.backward, Tensor.backward])


@dataclass(frozen=True)
class Operand:
    """A parameter, or a tensor computed from parameters before any tap, such as a normalised weight."""

    tensor: Tensor
    sources: frozenset[int]
    history: object
    """Its `grad_fn` when it was made."""

    @property
    def is_intact(self) -> bool:
        """False once it has been written to, or given a hook, which a rule would miss."""
        return self.tensor.grad_fn is self.history and not self.tensor._backward_hooks


@dataclass(frozen=True)
class Tap:
    """One tapped call."""

    key: SiteKey
    rows_per_record: int
    operands: Sequence[tuple[Operand, GradSampler]]


Hook = Callable[[Tap, Tensor | None, Tensor], None]
"""Called during the backward pass with a tap, its input and the gradient of its output."""


class _BackwardHook(torch.autograd.Function):
    """The identity, which calls a hook in the backward pass, unaffected by later in-place operations."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, anchor: Tensor, input: Tensor | None, tap: Tap, hook: Hook
    ) -> Tensor:
        ctx.save_for_backward(input)
        ctx.tap, ctx.hook = tap, hook
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(gradient.device.type, enabled=False):
            ctx.hook(ctx.tap, ctx.saved_tensors[0], gradient)
        return gradient, None, None, None, None


class Trace(TorchFunctionMode):
    """One forward pass, with taps at the sites that `may_tap` allows."""

    def __init__(
        self, model_loss: ModelLoss, batch: Batch, may_tap: Callable[[SiteKey], bool], hook: Hook
    ) -> None:
        super().__init__()
        self._parameters, self._may_tap, self._hook = model_loss.parameters, may_tap, hook
        self._num_records = len(next(iter(batch.values())))
        self._operands = {id(p): Operand(p, frozenset([i]), None) for i, p in enumerate(self._parameters)}
        # Every tap depends on the anchor, so asking for the anchor's gradient runs them all.
        self._anchor = torch.zeros((), device=model_loss.device, requires_grad=True)
        self.reordered = False
        """Whether the records may have been reordered, after which nothing was tapped."""
        self._calls: list[Function] = []
        self.layout: list[tuple[SiteKey, int]] = []
        """Each tap's key and rows for a record, in order."""
        with self:
            self.losses = model_loss.losses(batch)
        self._operands.clear()
        self.path = hash(tuple(self._calls))
        """A hash of the functions that gave tensors, in order. It changes with the branches taken."""

    def backward(self, weights: Tensor, *, retain_graph: bool = False) -> set[int]:
        """Differentiate the weighted losses. Returns the parameters that have a use without a tap."""
        if not self.losses.requires_grad:
            return set()
        if not _DIFFERENTIATING.isdisjoint(self._calls):
            return set(range(len(self._parameters)))
        wanted, weights = [*self._parameters, self._anchor], weights.to(self.losses)
        found = torch.autograd.grad(
            self.losses, wanted, weights, retain_graph=retain_graph, allow_unused=True
        )
        return {index for index, gradient in enumerate(found[:-1]) if gradient is not None}

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = self._call(func, args, kwargs or {})
        if isinstance(result, Tensor) or func in _DIFFERENTIATING:
            self._calls.append(func)
        return result

    def _call(self, func: Function, args: Sequence[object], kwargs: dict[str, object]) -> object:
        self.reordered = self.reordered or _reorders(func, args, self._num_records)
        tensors = list(_tensors_in([*args, *kwargs.values()]))
        operands = {id(t): o for t in tensors if (o := self._operands.get(id(t))) and o.is_intact}
        if not operands or not torch.is_grad_enabled():
            return func(*args, **kwargs)

        unfit = self.reordered or _is_recomputed() or any(tensor.is_complex() for tensor in tensors)
        site = None if unfit else find_site(OUT_OF_PLACE.get(func, func), args, kwargs)
        if site is not None and (tap := self._tap_for(func, site, operands)) is not None:
            return self._call_tapped(func, args, kwargs, site, tap)

        from_operands_alone = all(id(tensor) in operands or not tensor.requires_grad for tensor in tensors)
        result = func(*args, **kwargs)
        if from_operands_alone:
            sources = frozenset[int]().union(*(operand.sources for operand in operands.values()))
            for tensor in _tensors_in([result]):
                if tensor.grad_fn is not None:
                    self._operands[id(tensor)] = Operand(tensor, sources, tensor.grad_fn)
        return result

    def _tap_for(self, func: Function, site: Site, operands: dict[int, Operand]) -> Tap | None:
        covered = [(operands[id(tensor)], rule) for tensor, rule in site.operands if id(tensor) in operands]
        if not covered or site.rows == 0 or site.rows % self._num_records:
            return None
        if any(operand.tensor is site.input for operand, _ in covered):
            return None
        key = (func, frozenset[int]().union(*(operand.sources for operand, _ in covered)))
        return Tap(key, site.rows // self._num_records, covered) if self._may_tap(key) else None

    def _call_tapped(
        self, func: Function, args: Sequence[Any], kwargs: dict[str, object], site: Site, tap: Tap
    ) -> object:
        self.layout.append((tap.key, tap.rows_per_record))
        detached = {id(operand.tensor): operand.tensor.detach() for operand, _ in tap.operands}
        output = OUT_OF_PLACE.get(func, func)(
            *(detached.get(id(value), value) for value in args),
            **{name: detached.get(id(value), value) for name, value in kwargs.items()},
        )
        input = None if site.input is None else site.input.detach()
        if func in OUT_OF_PLACE and input is not None:
            input = input.clone()
        output = _BackwardHook.apply(output, self._anchor, input, tap, self._hook)
        return args[0].copy_(output) if func in OUT_OF_PLACE else output


def _tensors_in(values: Sequence[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _is_recomputed() -> bool:
    """Activation checkpointing runs a call again without its tap, and would hand it the wrong tensors."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def _reorders(func: Function, args: Sequence[Any], num_records: int) -> bool:
    if func is Tensor.__getitem__:
        if any(index.dtype == torch.bool for index in _tensors_in(args[1:])):
            return True
        rows = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
        is_list = isinstance(rows, list | np.ndarray) or (isinstance(rows, Tensor) and rows.ndim == 1)
        if not is_list or not len(rows) == len(args[0]) == num_records:
            return False
        return (rows if isinstance(rows, list) else rows.tolist()) != list(range(num_records))
    return func in _REORDERING or (func is torch.where and len(args) == 1)

"""Watch a forward pass for the calls in which parameters meet records, and tap their gradients.

A tap is a backward hook on one call of a torch function. The call runs on detached operands, so autograd
computes no weight gradient for it, and a parameter that autograd still reaches has a use that no rule covers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mixmin.privacy.clipping.kernels import sound_backward
from mixmin.privacy.clipping.model_loss import Batch, ModelLoss
from mixmin.privacy.clipping.rules import OUT_OF_PLACE, Function, GradSampler, Site, find_site
from mixmin.privacy.clipping.transfer import send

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


def _opened(function: Function) -> Function:
    """The same Python code, without the first lines that hand the whole call to a mode."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)


# These have no rule of their own, and are made of calls that have.
_COMPOSITES: dict[Function, Function] = {
    functional.multi_head_attention_forward: _opened(functional.multi_head_attention_forward)
}


class SiteKey(NamedTuple):
    """What the probe decides on: all calls of a function with operands from the same parameters."""

    function: Function
    sources: frozenset[int]
    """The indices of those parameters."""
    time_first: bool
    """Whether the rows are [positions, records], flattened or not, as in `nn.MultiheadAttention`."""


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
    num_records: int
    has_columns: bool
    marker: tuple[int, int] | None
    """Under checkpointing, the shape of an empty tensor that is saved to tell this site from all others."""

    def records_first(self, rows: Tensor) -> Tensor:
        if not self.key.time_first:
            return rows
        if self.has_columns:
            return rows.transpose(0, 1)
        return torch.unflatten(rows, 0, (-1, self.num_records)).transpose(0, 1).flatten(0, 1)


Hook = Callable[[Tap, Tensor | None, Tensor], None]
"""Called during the backward pass with a tap, its input and its output's gradient, records first."""


class _BackwardHook(torch.autograd.Function):
    """The identity, which calls a hook in the backward pass, unaffected by later in-place operations."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, anchor: Tensor, input: Tensor | None, tap: Tap, hook: Hook
    ) -> Tensor:
        ctx.save_for_backward(input, None if tap.marker is None else anchor.new_empty(tap.marker))
        ctx.tap, ctx.hook = tap, hook
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tap, (input, marker) = ctx.tap, ctx.saved_tensors
        if marker is not None and marker.shape != tap.marker:
            raise RuntimeError("a checkpointed function made other calls when it was run again")
        with torch.autocast(gradient.device.type, enabled=False):
            ctx.hook(tap, None if input is None else tap.records_first(input), tap.records_first(gradient))
        return gradient, None, None, None, None


class Trace(TorchFunctionMode):
    """One forward pass, with taps at the sites that `may_tap` allows.

    Unless it `waits`, it reads nothing from the device, and the caller must heed `found_reordered`.
    """

    def __init__(
        self,
        model_loss: ModelLoss,
        batch: Batch,
        may_tap: Callable[[SiteKey], bool],
        hook: Hook,
        *,
        waits: bool = True,
    ) -> None:
        super().__init__()
        self._parameters, self._may_tap, self._hook = model_loss.parameters, may_tap, hook
        self._num_records, self._waits = len(next(iter(batch.values()))), waits
        self._operands = {id(p): Operand(p, frozenset([i]), None) for i, p in enumerate(self._parameters)}
        # Every tap depends on the anchor, so asking for the anchor's gradient runs them all.
        self._anchor = torch.zeros((), device=model_loss.device, requires_grad=True)
        self.reordered = False
        """Whether the records may have been reordered, after which nothing was tapped."""
        self.found_reordered: Tensor | bool = False
        """Whether they were reordered by an index that was not read. If so, the taps are worthless."""
        self._calls: list[Function] = []
        self.layout: list[tuple[SiteKey, int]] = []
        """Each tap's key and rows for a record, in order."""
        self._markers: dict[SiteKey, int] = {}
        self._is_checkpointed = self._has_run = False
        with self:
            self.losses = model_loss.losses(batch)
        self._has_run = True
        if not self._is_checkpointed:
            self._operands.clear()
        self.path = hash(tuple(self._calls))
        """A hash of the functions that gave tensors, in order. It changes with the branches taken."""

    def backward(self, weights: Tensor, *, retain_graph: bool = False) -> set[int]:
        """Differentiate the weighted losses. Returns the parameters that have a use without a tap."""
        if not self.losses.requires_grad:
            return set()
        if not _DIFFERENTIATING.isdisjoint(self._calls):
            return set(range(len(self._parameters)))
        weights = send(weights.to(self.losses.dtype), self.losses.device)
        # Checkpointing runs calls again, and they must save the same tensors, so they are tapped again. Given
        # tensors in place of edges, `grad` would itself be a watched call, within which nothing is watched.
        losses, *wanted = map(get_gradient_edge, [self.losses, *self._parameters, self._anchor])
        with sound_backward(self.losses), ExitStack() as watching:
            if self._is_checkpointed:
                watching.enter_context(self)
            found = torch.autograd.grad(
                [losses], wanted, [weights], retain_graph=retain_graph, allow_unused=True
            )
        return {index for index, gradient in enumerate(found[:-1]) if gradient is not None}

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func in _COMPOSITES:
            with self:
                return _COMPOSITES[func](*args, **kwargs or {})
        if self._has_run:
            return self._call(func, args, kwargs or {})
        reorders = _reorders(func, args, self._num_records)
        if isinstance(reorders, Tensor) and not reorders.is_cpu and not self._waits:
            self.found_reordered = reorders | self.found_reordered
        elif reorders:
            self.reordered = True
        result = self._call(func, args, kwargs or {})
        if isinstance(result, Tensor) or func in _DIFFERENTIATING:
            self._calls.append(func)
        return result

    def _call(self, func: Function, args: Sequence[object], kwargs: dict[str, object]) -> object:
        tensors = list(_tensors_in([*args, *kwargs.values()]))
        operands = {id(t): o for t in tensors if (o := self._operands.get(id(t))) and o.is_intact}
        if not operands or not torch.is_grad_enabled():
            return func(*args, **kwargs)

        checkpointed = _is_checkpointed()
        self._is_checkpointed |= checkpointed
        unfit = (self.reordered and not self._has_run) or any(tensor.is_complex() for tensor in tensors)
        site = None if unfit else find_site(OUT_OF_PLACE.get(func, func), args, kwargs)
        if site is not None and (tap := self._tap_for(func, site, operands, checkpointed)) is not None:
            return self._call_tapped(func, args, kwargs, site, tap)

        from_operands_alone = all(id(tensor) in operands or not tensor.requires_grad for tensor in tensors)
        with ExitStack() as saving:
            # Rules differentiate an operand apart from the backward pass, where it could not be recomputed.
            if checkpointed and from_operands_alone:
                saving.enter_context(saved_tensors_hooks(Tensor.detach, Tensor.detach))
            result = func(*args, **kwargs)
        if from_operands_alone:
            sources = frozenset[int]().union(*(operand.sources for operand in operands.values()))
            for tensor in _tensors_in([result]):
                if tensor.grad_fn is not None:
                    self._operands[id(tensor)] = Operand(tensor, sources, tensor.grad_fn)
        return result

    def _tap_for(
        self, func: Function, site: Site, operands: dict[int, Operand], checkpointed: bool
    ) -> Tap | None:
        covered = [(operands[id(tensor)], rule) for tensor, rule in site.operands if id(tensor) in operands]
        if not covered or any(operand.tensor is site.input for operand, _ in covered):
            return None
        sources = frozenset[int]().union(*(operand.sources for operand, _ in covered))
        count, has_columns = self._num_records, site.columns is not None
        for time_first, rows in (False, site.rows), (True, site.columns if has_columns else site.rows):
            key = SiteKey(func, sources, time_first)
            if site.rows and rows and rows % count == 0 and self._may_tap(key):
                marker = (0, self._markers.setdefault(key, len(self._markers))) if checkpointed else None
                return Tap(key, rows // count, covered, count, has_columns, marker)
        return None

    def _call_tapped(
        self, func: Function, args: Sequence[Any], kwargs: dict[str, object], site: Site, tap: Tap
    ) -> object:
        if not self._has_run:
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


def _is_checkpointed() -> bool:
    """Whether saved tensors go through hooks, as under activation checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def _reorders(func: Function, args: Sequence[Any], num_records: int) -> Tensor | bool:
    if func is Tensor.__getitem__:
        if any(index.dtype == torch.bool for index in _tensors_in(args[1:])):
            return True
        rows = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
        is_list = isinstance(rows, list | np.ndarray) or (isinstance(rows, Tensor) and rows.ndim == 1)
        if not is_list or not len(rows) == len(args[0]) == num_records:
            return False
        if isinstance(rows, Tensor):
            return (rows != torch.arange(num_records, device=rows.device)).any()
        return (rows if isinstance(rows, list) else rows.tolist()) != list(range(num_records))
    return func in _REORDERING or (func is torch.where and len(args) == 1)

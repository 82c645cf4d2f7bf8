"""Watch a forward pass for the calls in which parameters meet records, and tap their gradients.

A tap is a backward hook on one call of a torch function. The call runs on detached operands, so autograd
computes no weight gradient for it, and a parameter that autograd still reaches has a use that was not seen.
A call without a rule gets a copy of the operand for each record, whose gradient is that record's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

from mixmin.privacy.clipping.apart import Apart, call_with, is_of_records, tensors_in
from mixmin.privacy.clipping.dropout import Function, is_checkpointed
from mixmin.privacy.clipping.fallback import NoOnePass
from mixmin.privacy.clipping.model_loss import Batch, ModelLoss
from mixmin.privacy.clipping.rules import GradSampler, Site, find_site

_MOST_NUMBERS_COPIED = 2**27
# These take the values of their first argument only.
_LIKE_ANOTHER = frozenset([Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as, Tensor.reshape_as])


@dataclass(frozen=True)
class Operand:
    """A parameter, or a tensor computed from parameters before any tap, such as a normalised weight."""

    tensor: Tensor
    sources: frozenset[int]
    """The indices of those parameters."""
    history: object
    """Its `grad_fn` when it was made."""

    @property
    def is_intact(self) -> bool:
        """False once it has been written to, or given a hook, which a rule would miss."""
        return self.tensor.grad_fn is self.history and not self.tensor._backward_hooks


@dataclass(frozen=True)
class Tap:
    """One tapped call."""

    rows_per_record: int
    operands: Sequence[tuple[Operand, GradSampler]]

    @property
    def sources(self) -> frozenset[int]:
        return frozenset[int]().union(*(operand.sources for operand, _ in self.operands))


Hook = Callable[[Tap, Tensor | None, Tensor], None]
"""Called during the backward pass with a tap, its input and its output's gradient, records first."""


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
        (input,) = ctx.saved_tensors
        with torch._C.DisableTorchFunction():
            ctx.hook(ctx.tap, input, gradient)
        return gradient, None, None, None, None


class Trace(Apart):
    """One pass with taps."""

    def __init__(self, model_loss: ModelLoss, count: int, hook: Hook) -> None:
        super().__init__(count)
        self._hook = hook
        self._operands = {
            id(p): Operand(p, frozenset([i]), None) for i, p in enumerate(model_loss.parameters)
        }
        self.anchor = torch.zeros((), device=model_loss.device, requires_grad=True)
        """Every tap depends on it, so asking for its gradient runs them all."""
        self.uses: list[int] = []
        """The index of a parameter, for each tap that it is in."""

    def forward(self, function: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        losses = super().forward(function, batch)
        if not self._is_checkpointed:
            self._operands.clear()
        return losses

    def _compute(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        tensors = list(tensors_in(args[:1] if func in _LIKE_ANOTHER else [*args, *kwargs.values()]))
        operands = {id(t): o for t in tensors if (o := self._operands.get(id(t))) and o.is_intact}
        if not operands or not torch.is_grad_enabled():
            return super()._compute(func, args, kwargs)

        private = [id(tensor) for tensor in tensors if is_of_records(tensor)]
        site = None if any(map(Tensor.is_complex, tensors)) else find_site(func, args, kwargs)
        # A lookup of positions costs little for each record, where the table's gradient would cost much.
        if site and private == [id(site.input)] * (func is not functional.embedding or bool(private)):
            covered = [(operands[id(one)], rule) for one, rule in site.operands if id(one) in operands]
            return self._tapped(func, args, kwargs, site, Tap(len(site.input), covered))
        if not private:
            return self._derived(func, args, kwargs, tensors, operands)
        if _writes(func):  # vmap refuses to write records into an operand, and a copy would hide the write.
            operands.pop(id(args[0]), None)
        copies = {key: self._copied(operand) for key, operand in operands.items()}
        compute = super()._compute
        return call_with(lambda *own, **named: compute(func, own, named), args, kwargs, copies)

    def _tapped(
        self, func: Function, args: Sequence[Any], kwargs: dict[str, Any], site: Site, tap: Tap
    ) -> Tensor:
        def compute(rows: Tensor) -> Tensor:
            others = {id(operand.tensor): operand.tensor.detach() for operand, _ in tap.operands}
            output = call_with(func, args, kwargs, others | {id(site.input): rows})
            return self._hooked(output, rows.detach(), tap)

        return self.by_rows(site, compute)

    def _copied(self, operand: Operand) -> Tensor:
        tensor = operand.tensor.detach()
        if tensor.is_complex() or self.count * tensor.numel() > _MOST_NUMBERS_COPIED:
            raise NoOnePass(f"a weight without a rule is complex or too large to copy ({list(tensor.shape)})")
        with temporarily_pop_interpreter_stack():
            copies = tensor.expand(self.count, *tensor.shape).clone(memory_format=torch.contiguous_format)
            copies = self._hooked(copies, None, Tap(1, [(operand, lambda _, outputs, __: outputs.clone())]))
        return self.of_records(copies)

    def _hooked(self, output: Tensor, input: Tensor | None, tap: Tap) -> Tensor:
        self.uses += tap.sources
        hooked: Tensor = _BackwardHook.apply(output, self.anchor, input, tap, self._hook)
        return hooked

    def _derived(
        self,
        func: Function,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        operands: dict[int, Operand],
    ) -> object:
        """A call without records. What it makes of operands alone is an operand."""
        if any(tensor.requires_grad and id(tensor) not in operands for tensor in tensors):
            return func(*args, **kwargs)
        with ExitStack() as saving:
            # Rules differentiate an operand apart from the backward pass, where it could not be recomputed.
            if is_checkpointed():
                saving.enter_context(saved_tensors_hooks(Tensor.detach, Tensor.detach))
            result = func(*args, **kwargs)
        for tensor in tensors_in([result]):
            if tensor.grad_fn is not None:
                sources = frozenset[int]().union(*(operand.sources for operand in operands.values()))
                self._operands[id(tensor)] = Operand(tensor, sources, tensor.grad_fn)
        return result


def _writes(func: Function) -> bool:
    name = getattr(func, "__name__", "")
    return name.startswith(("__i", "__set")) if name.endswith("__") else name.endswith("_")

"""Compute records side by side, each as if it were alone.

The model runs under `torch.vmap` and is shown a batch of one record. The axis of the records is hidden from
it, and torch carries that axis through each operation by a rule that keeps its slices apart. So no operation
can mix records, and the code cannot learn their number, their order or a value of theirs. What would need a
value on the host, such as a branch, raises instead. None of this depends on what the records hold.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch._ops import HigherOrderOperator
from torch.nn import functional
from torch.utils.checkpoint import _StopRecomputationError

from mixmin.privacy.clipping.dropout import Function, Result, WithoutDropout
from mixmin.privacy.clipping.fallback import BadValue, NoOnePass, NotApart, is_out_of_memory, log_once
from mixmin.privacy.clipping.model_loss import Batch, count_records, isolated, select
from mixmin.privacy.clipping.precision import full_precision
from mixmin.privacy.clipping.recurrent import CELLS, is_plain, recurrent
from mixmin.privacy.clipping.rules import Site, find_site
from mixmin.privacy.clipping.state import parameters_unchanged
from mixmin.privacy.errors import PrivacyRefusal

HARMLESS_BRANCHES = {
    "transformers.masking_utils": (
        "_ignore_bidirectional_mask_sdpa",
        "_ignore_causal_mask_sdpa",
        "find_packed_sequence_indices",
    ),
    "transformers.modeling_utils": ("warn_if_padding_and_no_attention_mask",),
}
"""By module, functions that ask about the records' values only to take a short cut or to warn. They are told
False, whatever the records hold, and take the general way."""

_warn_of_loops = _functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]
_QUESTIONS = frozenset([Tensor.__bool__, Tensor.__contains__])
_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
# vmap allows these, though they could show other records, or make the loss depend on weights unseen.
_UNTRUSTED = frozenset(
    [
        *(Tensor.__repr__, Tensor.__format__, Tensor.as_strided, Tensor.as_strided_, torch.as_strided),
        *(Tensor.backward, torch.autograd.backward, torch.autograd.grad),
    ]
)
_ASSERTIONS: dict[Function, bool] = {
    **dict.fromkeys([torch._is_all_true, Tensor._is_all_true], True),
    **dict.fromkeys([torch._is_any_true, Tensor._is_any_true], False),
}
"""With the answer that lets a program go on. vmap gives one for all records, as to torch.distributions."""
_FILLS = frozenset([torch.index_fill, Tensor.index_fill, Tensor.index_fill_])
_OF_THE_PROGRAM = re.compile("vmap|functorch|Batching rule|doesn't have storage")
"""In torch's errors about what is asked of records, and not about their values."""


def _opened(function: Function) -> Function:
    """The same Python code, without the first lines that hand the whole call to a mode."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)


# These have no rule of their own, and are made of calls that have.
_COMPOSITES: dict[Function, Function] = {
    functional.multi_head_attention_forward: _opened(functional.multi_head_attention_forward)
}


def each_record(model: nn.Module, function: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
    """What `function` gives for each record of `batch` by itself, without gradients.

    Guarantee: up to rounding, no row of the result depends on another record, and none stays in `model`.
    """
    device, count = next(iter(batch.values())).device, count_records(batch)
    with torch.no_grad(), full_precision(device), parameters_unchanged(model):
        if count > 1:
            try:
                with isolated(model, device):
                    return Apart(count).forward(function, {name: one.clone() for name, one in batch.items()})
            except NoOnePass as obstacle:
                log_once(model, str(obstacle))

        def alone(record: int) -> Tensor:
            with isolated(model, device):
                return WithoutDropout().forward(function, select(batch, [record] if count else []))

        return torch.cat([alone(record) for record in range(count or 1)])


class Apart(WithoutDropout):
    """One pass over `count` records, which gives each what it would get alone, or raises NoOnePass."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count
        self._level: int | None = None
        self._obstacle: NoOnePass | None = None

    def forward(self, function: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        def for_one(record: Batch) -> Tensor:
            self._level = _functorch.maybe_current_level()
            with self:
                return function(record)

        with self._watched():
            found: Tensor = torch.vmap(for_one)({name: value[:, None] for name, value in batch.items()})
        return found.flatten(0, 1)

    def backward(self, differentiate: Callable[[], Result]) -> Result:
        with self._watched():
            return super().backward(differentiate)

    def _resumed(self, work: Callable[[], Result]) -> Result:
        found = []

        def for_one(nothing: Tensor) -> Tensor:
            with self:
                found.append(work())
            return nothing

        torch.vmap(for_one)(torch.empty(self.count))
        return found[0]

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """An error counts although the model caught it, since one record's values may have raised it."""
        _warn_of_loops(False)  # An operation without a rule is looped over.
        try:
            yield
        except Exception as error:
            if isinstance(error, PrivacyRefusal) or is_out_of_memory(error):
                raise
            self._note(error)
        finally:
            _warn_of_loops(True)
        if self._obstacle is not None:
            raise type(self._obstacle)(*self._obstacle.args)

    def _note(self, error: Exception) -> None:
        if self._obstacle is None and isinstance(error, NoOnePass):
            self._obstacle = type(error)(*error.args)
        elif self._obstacle is None:
            kind = NotApart if _OF_THE_PROGRAM.search(str(error)) else BadValue
            said = re.split(r"\. |\n", str(error))[0]
            self._obstacle = kind(f"the model cannot compute records side by side ({said})")

    def _call(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        try:
            if func in _COMPOSITES:
                with self:
                    return _COMPOSITES[func](*args, **kwargs)
            if isinstance(func, HigherOrderOperator):
                raise NotApart("the model has an autograd.Function, whose backward pass could mix records")
            if func in _UNTRUSTED or _crosses_records(func, args, kwargs):
                raise NotApart(f"the model calls {func.__name__} in a way that could mix records")
            if _functorch.maybe_current_level() != self._level:  # Inside a transform of the model's own.
                if func is functional.embedding:
                    raise NotApart("the model has an embedding inside a transform of its own")
                return func(*args, **kwargs)
            if (
                func in CELLS
                and is_plain(args)
                and is_of_records(args[0])
                and not any(map(is_of_records, args[2]))
            ):
                return recurrent(
                    func, args, lambda *own: self._compute(functional.linear, own, {}), self._on_rows
                )
            return self._compute(func, args, kwargs)
        except Exception as error:
            if not isinstance(error, _StopRecomputationError):  # So checkpointing ends its second run.
                self._note(error)
            raise

    def _compute(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        if func in _QUESTIONS and is_of_records(args[0]) and _is_harmless_branch():
            return False
        if func == _REQUIRES_GRAD and is_of_records(args[0]):  # vmap would say no.
            return _functorch.get_unwrapped(args[0]).requires_grad
        if func is Tensor.requires_grad_ and is_of_records(
            args[0]
        ):  # As transformers does for checkpointing.
            return args[0]
        if func in _ASSERTIONS and any(map(is_of_records, tensors_in([*args, *kwargs.values()]))):
            if bool(answer := func(*args, **kwargs)) != _ASSERTIONS[func]:
                raise BadValue("a record fails one of the model's assertions")
            return answer
        if func is functional.embedding and is_of_records(args[1]):
            return _look_up(*args, **kwargs)
        # For these, torch's rules are slower than one call on all records' rows, or there are none.
        if func is functional.scaled_dot_product_attention:
            return self._attention(**kwargs)
        site = find_site(func, args, kwargs)
        if site and [*map(id, filter(is_of_records, tensors_in([*args, *kwargs.values()])))] == [
            id(site.input)
        ]:
            return self.by_rows(site, lambda rows: call_with(func, args, kwargs, {id(site.input): rows}))
        return func(*args, **kwargs)

    def by_rows(self, site: Site, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """`compute` is given the rows of all records' inputs, and must make each row from that row alone."""
        by_record = self._by_record(site.input)
        with temporarily_pop_interpreter_stack():
            rows = compute(by_record.flatten(0, 1))
            # After a write to a view that autograd knows of, the backward pass would copy the whole gradient.
            output = torch.ops.aten._unsafe_view.default(rows, (*by_record.shape[:2], *rows.shape[1:]))
        return self.of_records(output)

    def _on_rows(self, compute: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> list[Tensor]:
        """The same for several inputs and outputs."""
        by_record = [*map(self._by_record, tensors)]
        with temporarily_pop_interpreter_stack():
            found = compute(*(one.flatten(0, 1) for one in by_record))
            found = [torch.unflatten(rows, 0, (self.count, -1)) for rows in found]
        return [*map(self.of_records, found)]

    def of_records(self, by_record: Tensor) -> Tensor:
        """From [records, ...] to what the model sees."""
        assert self._level is not None
        return _functorch._add_batch_dim(by_record, 0, self._level)

    def _by_record(self, tensor: Tensor) -> Tensor:
        if not is_of_records(tensor):
            return tensor.expand(self.count, *tensor.shape)
        values, axis = _functorch.get_unwrapped(tensor), _functorch.maybe_get_bdim(tensor)
        return values.movedim(axis, 0) if axis else values

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **settings: Any
    ) -> Tensor:
        attend, parts = functional.scaled_dot_product_attention, [query, key, value]
        is_usual = all(part.ndim == query.ndim > 2 and len(part) == len(query) for part in parts)
        if not is_usual or not any(map(is_of_records, parts)):
            return attend(query, key, value, attn_mask, **settings)
        query_rows, key_rows, value_rows = (self._by_record(part).flatten(0, 1) for part in parts)
        if attn_mask is not None:
            attn_mask = attn_mask[(None,) * (query.ndim - attn_mask.ndim)]
            if is_of_records(attn_mask) or len(attn_mask) > 1:
                attn_mask = self._by_record(attn_mask.expand(len(query), *attn_mask.shape[1:])).flatten(0, 1)
        rows = attend(query_rows, key_rows, value_rows, attn_mask, **settings)
        return self.of_records(torch.unflatten(rows, 0, (self.count, -1)))


def is_of_records(tensor: Tensor) -> bool:
    return _functorch.is_batchedtensor(tensor)


def tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def call_with(func: Function, args: Sequence[Any], kwargs: dict[str, Any], others: dict[int, Tensor]) -> Any:
    """With `others` in place of the tensors that have these ids."""

    def replaced(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(replaced, value))
        return others.get(id(value), value)

    return func(*map(replaced, args), **{name: replaced(value) for name, value in kwargs.items()})


def _crosses_records(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """With `scale_grad_by_freq`, an embedding's gradient mixes rows that its forward pass keeps apart. The
    rules of the others lay all records end to end, where an index can reach a neighbour's."""
    if func in _FILLS:
        return any(is_of_records(one) for one in tensors_in([*args[2:3], kwargs.get("index")]))
    if func is torch.embedding:
        return any(args[3:4]) or bool(kwargs) or is_of_records(args[0])
    return bool(kwargs.get("scale_grad_by_freq"))


def _look_up(ids: Tensor, table: Tensor, padding_idx: int | None, max_norm: float | None, **_: Any) -> Tensor:
    """`F.embedding` where each record has a table of its own."""
    if max_norm is not None:
        raise NotApart("the model has an embedding with max_norm")
    rows = table.index_select(0, ids.reshape(-1)).reshape(*ids.shape, table.shape[1])
    if padding_idx is None:
        return rows
    return torch.where((ids == padding_idx % len(table))[..., None], rows.detach(), rows)


def _is_harmless_branch() -> bool:
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith(("torch.", __package__)):
        frame = frame.f_back
    return frame.f_code.co_name in HARMLESS_BRANCHES.get(frame.f_globals.get("__name__"), ())

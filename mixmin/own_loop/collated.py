"""Between what a caller's collate function gives, and the flat tensors that the clipper takes.

A tree of tensors with the records first goes as its leaves. Anything else, such as a graph or a unit's images
of several sizes, goes as the bytes of each record by itself. Reading those takes the host, so such a unit
gets a pass of its own.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from mixmin.errors import InputError
from mixmin.privacy.clipping import Batch

AnyLoss = Callable[[Any, Any], Tensor]
"""Gives one loss a record, from a batch in the form that the caller's data has."""

_PICKLED = "pickled"


@runtime_checkable
class SplitLoss(Protocol):
    """A loss that was written for a whole batch, and is given each record by itself."""

    def of_batch(self, model: Any, batch: Any) -> Tensor: ...


@dataclass(frozen=True)
class Tree:
    """The form of the caller's batches, with the name of each tensor in its place."""

    names: Any

    @classmethod
    def of(cls, collated: Any) -> Tree:
        return cls(_mapped(collated, lambda name, part: name if isinstance(part, Tensor) else type(part)))

    def flat(self, collated: Any, count: int) -> Batch | None:
        """None unless it has this form and `count` records."""
        batch = leaves(collated)
        fits = all(one.layout == torch.strided and one.shape[:1] == (count,) for one in batch.values())
        return batch if batch and fits and Tree.of(collated) == self else None

    def rebuilt(self, batch: Batch) -> Any:
        return _mapped(
            self.names,
            lambda name, part: batch[part] if isinstance(part, str) else _Withheld(name, part),
            str,
        )


class _Withheld:
    """In the place of what holds no tensor, such as a column of text. A loss that reads it must be given
    bytes instead, so nothing that is done with it may succeed."""

    def __init__(self, name: str, kind: type) -> None:
        self._name, self._kind = name, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def _refuse(self, *_: object) -> NoReturn:
        raise InputError(
            f"the loss reads {self._name}, which holds no tensor, only for some records; make it a tensor"
        )

    __getattr__ = __getitem__ = __iter__ = __len__ = __bool__ = __eq__ = __hash__ = __repr__ = _refuse


def leaves(collated: Any) -> Batch:
    """As plain tensors, since the notes that a subclass keeps of its records would not survive joining."""
    parts: dict[str, Any] = {}
    _mapped(collated, parts.__setitem__)
    return {name: part.as_subclass(Tensor) for name, part in parts.items() if isinstance(part, Tensor)}


def _mapped(tree: Any, change: Callable[[str, Any], Any], kind: type = Tensor, name: str = "batch") -> Any:
    """Changes each `kind`, and each largest part that holds none."""
    if isinstance(tree, kind) or not _holds(tree, kind):
        return None if tree is None else change(name, tree)
    if isinstance(tree, Mapping):
        return {key: _mapped(part, change, kind, f"{name}[{key!r}]") for key, part in tree.items()}
    parts = [_mapped(part, change, kind, f"{name}[{at}]") for at, part in enumerate(tree)]
    return tree._make(parts) if hasattr(tree, "_make") else type(tree)(parts)


def _holds(tree: Any, kind: type) -> bool:
    parts = tree.values() if isinstance(tree, Mapping) else tree if isinstance(tree, list | tuple) else ()
    return isinstance(tree, kind) or any(_holds(part, kind) for part in parts)


def pickled(records: list[Any]) -> Batch:
    """Each of `records` was collated by itself."""
    rows = []
    for record in records:
        _Pickler(file := io.BytesIO()).dump(record)
        rows.append(torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8))
    return {_PICKLED: nn.utils.rnn.pad_sequence(rows, batch_first=True)}


@dataclass(frozen=True)
class CallersLoss:
    """The caller's `loss`, on flat batches."""

    loss: AnyLoss
    tree: Tree | None

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        if self.tree and _PICKLED not in batch:
            return self.loss(model, self.tree.rebuilt(batch))
        rows = batch[_PICKLED]
        records = (_Unpickler(row.tobytes(), rows.device).load() for row in rows.cpu().numpy())
        losses = [self.loss(model, record) for record in records]
        return torch.cat(losses) if losses[0].ndim else losses[0]


class _Pickler(pickle.Pickler):
    """torch would write all the memory that a tensor is a view of, and its address."""

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return None
        dense = value.detach().as_subclass(Tensor).to_dense().cpu().contiguous()
        numbers = dense.view(-1).view(torch.uint8).numpy().tobytes()
        return (
            type(value),
            vars(value),
            value.layout == torch.strided,
            dense.dtype,
            tuple(dense.shape),
            numbers,
        )


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, device: torch.device) -> None:
        super().__init__(io.BytesIO(content))
        self._device = device

    def persistent_load(self, written: Any) -> Tensor:
        kind, notes, is_dense, dtype, shape, numbers = written
        flat = torch.frombuffer(bytearray(numbers), dtype=dtype) if numbers else torch.empty(0, dtype=dtype)
        tensor = flat.view(shape).to(self._device)
        tensor = tensor.as_subclass(kind) if is_dense else tensor.to_sparse()
        vars(tensor).update(notes)
        return tensor

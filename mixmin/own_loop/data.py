"""A caller's tensors or Dataset, as the examples that DP-SGD samples from."""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from mixmin.data.units import lookalike_doubts, names_a_person
from mixmin.errors import InputError, PrivacyRefusal, explained, suggest
from mixmin.own_loop.collated import AnyLoss, CallersLoss, Tree, leaves, pickled
from mixmin.privacy.clipping import Batch, Part
from mixmin.privacy.clipping.dropout import generators_restored
from mixmin.privacy.clipping.model_loss import count_records, select
from mixmin.privacy.dp_sgd import Rows, UnitExamples
from mixmin.privacy.keys import tag_units, unit_ids

Collate = Callable[[list[Any]], Any]

Draws = NDArray[np.float64]
Group = tuple[Rows, Batch]
"""The unit of each record, and the records."""

_UNITS_A_TASK, _FEW = 32, 4


@dataclass(frozen=True)
class Reading:
    """One way to hand the caller's data to the caller's loss."""

    examples: UnitExamples
    loss: CallersLoss
    together: Callable[[], tuple[Batch, Batch] | None] = lambda: None
    """Where records go as bytes: a few as one batch of the caller's, and the same few each by itself."""


def readings_of(
    data: Any, loss: AnyLoss, units: Any, *, collate_fn: Collate | None, num_workers: int, batch_size: int
) -> Iterator[Reading]:
    """The faster first. `units` holds an id a record, or names a column of them."""
    if units is ...:
        _require_no_person(data)
        units = None
    if isinstance(units, str):
        data, units = _without_column(data, units)
    if isinstance(data, Mapping) and collate_fn is not None:
        raise InputError("collate_fn is for a Dataset; a dict of tensors is collated already")
    if isinstance(data, Mapping) or (type(data) is TensorDataset and collate_fn is None):
        yield _of_tensors(data if isinstance(data, Mapping) else data.tensors, loss, units)
        return

    if isinstance(data, IterableDataset) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        raise InputError(
            f"data is a {type(data).__name__}. Poisson sampling picks the records itself, so it needs a dict "
            "of tensors or a Dataset with a length and an index; of a DataLoader, pass its .dataset"
        )
    if collate_fn is None and hasattr(data, "with_format") and data.format["type"] is None:
        data = data.with_format("torch")
    (tags, owners), collate = _units(units, len(data)), collate_fn or default_collate
    with explained("data[0] cannot be read and collated"), _generators_restored():
        tree = Tree.of(collate([first := data[0]]))
        has_records_first = all(tree.flat(collate([first] * count), count) for count in (1, 2))
    for form in [tree, None] if has_records_first else [None]:
        reader = _Reader(data, collate, form)
        examples = _ReadByUnit(tags, owners, reader, 1, num_workers=num_workers, batch_size=batch_size)
        _require_repeatable(examples)
        yield Reading(examples, CallersLoss(loss, form), reader.together)


def _of_tensors(data: Any, loss: AnyLoss, units: Any) -> Reading:
    def as_tensors(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {name: as_tensors(value) for name, value in part.items()}
        return tuple(map(as_tensors, part)) if part is data else torch.as_tensor(part).detach()

    with explained("data must be a dict of tensors with the records first, or a Dataset"):
        tree = Tree.of(held := as_tensors(data))
        num_records = count_records(tensors := leaves(held))
    tags, owners = _units(units, num_records)
    examples = UnitExamples(tags, owners, lambda rows, _: select(tensors, torch.from_numpy(rows)))
    return Reading(examples, CallersLoss(loss, tree))


def _require_repeatable(examples: UnitExamples) -> None:
    """A Dataset or collator with a state of its own lets one unit shift what all later ones are given."""
    with explained("the data cannot be read and collated"), _generators_restored():
        for rows in examples.by_unit[:_UNITS_A_TASK]:
            first, second = (examples.load(rows[:2], np.array([[1 / (rows[0] + 2)]])) for _ in range(2))
            if any(not first[name].nan_to_num().equal(second[name].nan_to_num()) for name in first):
                raise PrivacyRefusal(
                    "the Dataset or collate_fn has a generator or another state of its own, so one unit "
                    "would change how others are read. Draw from the global generator of torch, numpy or "
                    "random, which is seeded in secret for each unit, or seed yours from it for each item"
                )


def _columns(data: Any) -> list[str] | None:
    return list(data) if isinstance(data, Mapping) else getattr(data, "column_names", None)


def _require_no_person(data: Any) -> None:
    columns = _columns(data)
    if columns is None and isinstance(data, Dataset | Sequence) and not isinstance(data, IterableDataset):
        with suppress(Exception), _generators_restored():  # What cannot be read is reported later.
            columns = _columns(data[0])
    if name := next((one for one in columns or () if names_a_person(str(one))), None):
        raise InputError(
            f"{name!r} seems to say whose each record is, and units is left out, so the guarantee would "
            "cover one record and not one person; pass those ids as units, or units=None if that is meant"
        )


def _without_column(data: Any, column: str) -> tuple[Any, Any]:
    if (columns := _columns(data)) is None:
        raise InputError(f"units names a column, and a {type(data).__name__} has none; pass an id a record")
    if column not in columns:
        raise InputError(f"the data has no column {column!r} for the units; {suggest(column, columns)}")
    if isinstance(data, Mapping):
        return {name: value for name, value in data.items() if name != column}, data[column]
    return data.remove_columns(column), data.with_format(None)[column][:]


def _units(units: Any, num_records: int) -> tuple[NDArray[np.uint8], Rows]:
    try:
        ids = unit_ids(range(num_records) if units is None else units)
    except ValueError as error:
        raise InputError(str(error)) from None
    if not num_records:
        raise InputError("data has no records")
    if len(ids) != num_records:
        raise InputError(f"units must hold one id a record: it has {len(ids)}, and data has {num_records}")
    places = {unit: place for place, unit in enumerate(dict.fromkeys(ids))}
    if units is not None and (doubts := lookalike_doubts(places, "units")):
        raise InputError(doubts[0])
    return tag_units(places), np.array([places[unit] for unit in ids])


@dataclass(frozen=True)
class _Reader:
    """Loads the records of one unit. Random transforms draw from that unit's own secret seed."""

    data: Any
    collate: Collate
    tree: Tree | None

    def __call__(self, rows: Rows, draws: Draws) -> Batch:
        seed = int(draws[0, 0] * 2**53)
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        items = [self.data[row] for row in rows.tolist()]
        with suppress(RuntimeError, ValueError):  # The unit's records may differ in shape.
            if self.tree and (batch := self.tree.flat(self.collate(items), len(items))):
                return batch
        with explained(f"data[{rows[0]}], or another record of its unit, cannot be collated and pickled"):
            return pickled([self.collate([item]) for item in items])

    def together(self) -> tuple[Batch, Batch] | None:
        """None if the records go as tensors, if these cannot be collated together, or if collating draws."""
        if self.tree:
            return None
        with _generators_restored(), suppress(RuntimeError, ValueError):
            items = [self.data[row] for row in range(min(len(self.data), _FEW))]
            first, second = (pickled([self.collate([item]) for item in items]) for _ in range(2))
            if all(map(torch.equal, first.values(), second.values())):
                return pickled([self.collate(items)]), first
        return None


def _generators_restored() -> AbstractContextManager[None]:
    return generators_restored(torch.device("cpu"))


@dataclass(frozen=True, kw_only=True)
class _ReadByUnit(UnitExamples):
    """Guarantee: `load` is never shown two units at once, so a collate_fn that pads to the longest, mixes
    up or normalises lets no unit change another's tensors. An item of the Dataset must read no other."""

    num_workers: int
    batch_size: int

    def parts(self, rows: Rows, draws: Draws) -> Iterator[Part]:
        starts = np.flatnonzero(np.diff(self.owners[rows], prepend=-1))[1:]
        units = list(zip(np.split(rows, starts), np.split(draws, starts), strict=True)) if len(rows) else []
        tasks = [units[start : start + _UNITS_A_TASK] for start in range(0, len(units), _UNITS_A_TASK)]
        read = _Tasks(self.load, self.owners, self.batch_size)
        done = self._workers(tasks) if self.num_workers else map(read.__getitem__, tasks)
        for owners, batch in _joined((group for groups in done for group in groups), self.batch_size):
            yield owners, partial(_select, batch)

    @cached_property
    def _workers(self) -> Callable[[list[Any]], Iterable[list[Group]]]:
        waiting: list[Any] = []
        loader = DataLoader(
            _Tasks(self.load, self.owners, self.batch_size),
            batch_size=None,
            sampler=waiting,
            collate_fn=list,
            num_workers=self.num_workers,
            persistent_workers=True,
            generator=torch.Generator(),  # Or it would draw from the host's.
        )

        def run(tasks: list[Any]) -> Iterable[list[Group]]:
            waiting[:] = tasks
            return loader

        return run


@dataclass(frozen=True)
class _Tasks(Dataset[list[Group]]):
    """Indexed by the rows and draws of a few units."""

    load: Callable[[Rows, Draws], Batch]
    owners: Rows
    batch_size: int

    def __getitem__(self, units: list[tuple[Rows, Draws]]) -> list[Group]:
        with _generators_restored():
            batches = [(self.owners[rows[0]], self.load(rows, draws)) for rows, draws in units]
        groups = ((np.full(count_records(batch), unit), batch) for unit, batch in batches)
        return list(_joined(groups, self.batch_size))


def _joined(groups: Iterable[Group], batch_size: int) -> Iterator[Group]:
    """Join groups whose tensors have equal shapes and types, up to `batch_size` records."""
    waiting: dict[Hashable, list[Group]] = {}
    sizes: dict[Hashable, int] = {}
    for owners, batch in groups:
        form = form_of(batch)
        if form in waiting and sizes[form] + len(owners) > batch_size:
            yield _join(waiting.pop(form))
        sizes[form] = len(owners) + (sizes[form] if form in waiting else 0)
        waiting.setdefault(form, []).append((owners, batch))
    yield from map(_join, waiting.values())


def form_of(batch: Batch) -> Hashable:
    return tuple((name, value.shape[1:], value.dtype) for name, value in batch.items())


def concatenate(batches: list[Batch]) -> Batch:
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def _join(groups: list[Group]) -> Group:
    return np.concatenate([owners for owners, _ in groups]), concatenate([batch for _, batch in groups])


def _select(batch: Batch, positions: NDArray[np.intp]) -> Batch:
    return select(batch, torch.from_numpy(positions))

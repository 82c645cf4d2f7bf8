"""Cut a logical batch into physical ones, and read each while an accelerator computes the one before."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import torch
from numpy.typing import NDArray

from mixmin.privacy.clipping.model_loss import Batch, count_records, select
from mixmin.privacy.clipping.transfer import pinned, send

Load = Callable[[NDArray[np.intp]], Batch]
"""Gives the records at these indices of the logical batch. It may be called from another thread."""


@dataclass(frozen=True)
class Pack:
    """Whole units that fit in one physical batch, or one unit that needs several."""

    sizes: NDArray[np.intp]
    """The number of records of each unit."""
    batches: list[NDArray[np.intp]]
    """The indices in each physical batch, a unit's records together."""
    padded_to: int = 0
    """The records are repeated until a physical batch has this many."""

    def only(self, unit: int) -> Pack:
        """One unit of a pack that has a single physical batch."""
        start, sizes = self.sizes[:unit].sum(), self.sizes[unit : unit + 1]
        return Pack(sizes, [self.batches[0][start : start + sizes[0]]])


def pack_units(units: NDArray[np.int64], physical_batch_size: int, *, pad: bool = False) -> list[Pack]:
    """Units go in order of size, so that those of one size can be computed together.

    With `pad`, the shapes that a unit is computed in follow from its own size alone: a full physical batch
    if there is room for another unit, and otherwise nothing but its own records.
    """
    _, unit_of_record, sizes = np.unique(units, return_inverse=True, return_counts=True)
    indices = np.lexsort((unit_of_record, sizes[unit_of_record]))
    sizes = np.sort(sizes)
    bounds = np.concatenate([[0], np.cumsum(sizes)])
    packs, first = [], 0
    while first < len(sizes):
        fitting = int(np.searchsorted(bounds, bounds[first] + physical_batch_size, side="right")) - 1
        last = max(fitting, first + 1)
        records = indices[bounds[first] : bounds[last]]
        num_batches = math.ceil(len(records) / physical_batch_size)
        padded_to = physical_batch_size if pad and sizes[first] < physical_batch_size else 0
        packs.append(Pack(sizes[first:last], np.array_split(records, num_batches), padded_to))
        first = last
    return packs


def padded(batch: Batch, size: int) -> Batch:
    """The records, repeated until there are at least `size`."""
    count = count_records(batch)
    return select(batch, torch.arange(size) % count) if 0 < count < size else batch


def prefetch(packs: Sequence[Pack], load: Load, device: torch.device) -> Generator[Batch, None, None]:
    """Each physical batch on `device`. One more is in memory at most."""

    def read(indices: NDArray[np.intp], padded_to: int) -> Batch:
        batch = load(indices)
        if count_records(batch) != len(indices):
            raise ValueError("load must return one record for each index that it is given")
        return {name: pinned(value, device) for name, value in padded(batch, padded_to).items()}

    batches = [(indices, pack.padded_to) for pack in packs for indices in pack.batches]
    # On the CPU, a reading thread would bring a second team of OpenMP threads, which slows all that follows.
    ahead = [] if device.type == "cpu" else batches[1:]
    with ThreadPoolExecutor(1, thread_name_prefix="mixmin-read") as reader:
        coming = None
        for current, following in zip_longest(batches, ahead):
            batch = read(*current) if coming is None else coming.result()
            coming = None if following is None else reader.submit(read, *following)
            yield {name: send(value, device) for name, value in batch.items()}

"""Cut a logical batch into physical ones, and read each while the one before it is computed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mixmin.privacy.clipping.objective import Batch, count_records

Load = Callable[[NDArray[np.intp]], Batch]
"""Gives the records at these positions of the logical batch. It may be called from another thread."""


@dataclass(frozen=True)
class Pack:
    """Whole units that fit in one physical batch, or one unit that needs several."""

    sizes: NDArray[np.intp]
    """The number of records of each unit."""
    reads: list[NDArray[np.intp]]
    """The positions in each physical batch, a unit's records together."""


def pack_units(units: NDArray[Any], physical_batch_size: int) -> list[Pack]:
    """Units go in order of size, so that those of one size can be computed together without padding."""
    _, unit_of_record, sizes = np.unique(units, return_inverse=True, return_counts=True)
    positions = np.lexsort((unit_of_record, sizes[unit_of_record]))
    sizes = np.sort(sizes)
    bounds = np.concatenate([[0], np.cumsum(sizes)])
    packs, first = [], 0
    while first < len(sizes):
        fitting = int(np.searchsorted(bounds, bounds[first] + physical_batch_size, side="right")) - 1
        last = max(fitting, first + 1)
        records = positions[bounds[first] : bounds[last]]
        packs.append(
            Pack(sizes[first:last], np.array_split(records, -(-len(records) // physical_batch_size)))
        )
        first = last
    return packs


def read_ahead(reads: Sequence[NDArray[np.intp]], load: Load, device: torch.device) -> Iterator[Batch]:
    """Each physical batch on `device`. One more is in memory at most."""

    def read(positions: NDArray[np.intp]) -> Batch:
        batch = load(positions)
        if count_records(batch) != len(positions):
            raise ValueError("load must return one record for each position that it is given")
        return batch

    # The thread starts only when there is a second batch, so a step of one batch does not pay for it.
    with ThreadPoolExecutor(1, thread_name_prefix="mixmin-read") as reader:
        coming = None
        for index, positions in enumerate(reads):
            batch = read(positions) if coming is None else coming.result()
            if index + 1 < len(reads):
                coming = reader.submit(read, reads[index + 1])
            yield {name: value.to(device) for name, value in batch.items()}

"""Which records of a physical batch belong to which unit."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mixmin.privacy.clipping.transfer import send


@dataclass(frozen=True)
class Block:
    """Neighbouring units of `size` records each, whose rows are one view without padding."""

    size: int
    units: slice
    records: slice


class Units:
    """In order of size, each with its records together. Any records after theirs are padding."""

    def __init__(self, sizes: NDArray[np.intp], device: torch.device) -> None:
        self.count, self.num_records = len(sizes), int(sizes.sum())
        self.of_record = send(torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes)), device)
        firsts = [0, *(np.flatnonzero(np.diff(sizes)) + 1).tolist(), len(sizes)]
        starts = np.concatenate([[0], np.cumsum(sizes)])[firsts].tolist()
        self.blocks = [
            Block(int(sizes[units[0]]), slice(*units), slice(*records))
            for units, records in zip(pairwise(firsts), pairwise(starts), strict=True)
        ]

    def sum(self, by_record: Tensor) -> Tensor:
        """[records, ...] to [units, ...]. A NaN stays in its own unit, as it would not in a product."""
        if self.count == self.num_records:
            return by_record
        return torch.zeros_like(by_record[: self.count]).index_add_(0, self.of_record, by_record)

"""What a proxy of a labelled source is."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Block = NDArray[Any]
"""An array of any dtype: pixels, tokens or features."""
Labels = NDArray[np.int8]
"""[records, labels]: 1 for positive, 0 for negative, -1 for unknown."""
State = dict[str, Block]


class Inputs(Protocol):
    """Records that are fetched a batch at a time. A numpy array is one; so is an array on disk."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Indices, /) -> Block: ...


class Proxy(Protocol):
    """One model for all the labels of one set of records."""

    def fit(self, inputs: Inputs, labels: Labels) -> None: ...

    def scores(self, batch: Block) -> Block:
        """[records, labels], higher where a label is likelier. A record's scores must depend on it alone."""
        ...

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


@dataclass(frozen=True)
class Subset:
    inputs: Inputs
    rows: Indices

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Indices, /) -> Block:
        return self.inputs[self.rows[rows]]


def in_batches(inputs: Inputs, batch_size: int) -> Iterator[Block]:
    for start in range(0, len(inputs), batch_size):
        yield inputs[np.arange(start, min(start + batch_size, len(inputs)))]

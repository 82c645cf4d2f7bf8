"""Inputs that are filled up at their end, as texts are, and need not be computed at their whole width."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mixmin.privacy.clipping import Batch
from mixmin.privacy.dp_sgd import Rows, UnitExamples

Lengths = Callable[[Tensor], Tensor]
"""From [records, width] inputs, how much of each is not padding."""

_NARROWEST, _READ_AT_ONCE = 8, 4096


def cut_to_the_longest(batch: Batch, lengths: Lengths | None) -> Batch:
    """For public records only, since each then changes how the others are computed."""
    return _cut(batch, ["inputs"], max(int(lengths(batch["inputs"]).max()), 1)) if lengths else batch


def cut_inputs_by_unit(examples: UnitExamples, lengths: Lengths | None) -> UnitExamples:
    if lengths is None:
        return examples
    found = np.zeros(len(examples.owners), dtype=np.int64)
    for rows, batch in examples.in_blocks(_READ_AT_ONCE):
        found[rows] = lengths(batch["inputs"]).numpy()
    return cut_by_unit(examples, ["inputs"], found)


def cut_by_unit(examples: UnitExamples, fields: Collection[str], lengths: Rows) -> UnitExamples:
    """Guarantee: a unit's width follows from its own records, and only units of one width share a batch.

    There are two widths to each doubling, since each one costs a step a physical batch that is not full.
    """
    longest = np.full(len(examples.tags), _NARROWEST)
    np.maximum.at(longest, examples.owners, lengths)
    steps = 2 ** np.floor(np.log2(longest)).astype(np.int64) // 2
    widths = -(-longest // steps) * steps

    def load(rows: Rows, draws: NDArray[np.float64]) -> Batch:
        return _cut(examples.load(rows, draws), fields, int(widths[examples.owners[rows]].max()))

    return replace(examples, load=load, groups=widths)


def _cut(batch: Batch, fields: Collection[str], width: int) -> Batch:
    return {name: own[:, :width].contiguous() if name in fields else own for name, own in batch.items()}

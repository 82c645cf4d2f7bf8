"""What a mixture is made of, whatever the task."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mixmin.data.cells import folded

SINGLE_OUTPUT = "all"
MAX_SOURCES = 10_000

Weights = NDArray[np.float64]
"""[outputs, sources], each row on the simplex."""


@dataclass(frozen=True)
class Sources:
    """The sources, and the outputs that each get a weight vector over them. All of this is public."""

    outputs: tuple[str, ...]
    names: tuple[str, ...]
    offered: NDArray[np.bool_]
    """[outputs, sources]: whether the output may give the source any weight."""
    namesakes: NDArray[np.bool_]
    """[outputs, sources]: whether the source's label has the output's name."""
    pools: NDArray[np.int64]
    """Each source's pool. A pool is a set of records, which several sources may share."""
    pool_sizes: NDArray[np.int64]
    frequencies: NDArray[np.float64] | None = None
    """Where the sources are tokens, their shares of the public text."""

    @classmethod
    def unsized(cls, outputs: Sequence[str], names: Sequence[str], offered: NDArray[np.bool_]) -> Sources:
        """Sources that are known by name alone."""
        last_parts = [folded(name.rpartition("/")[2]) for name in names]
        namesakes = np.array(list(map(folded, outputs)))[:, None] == np.array(last_parts)
        namesakes &= tuple(outputs) != (SINGLE_OUTPUT,)
        pools = np.arange(len(names))
        return cls(tuple(outputs), tuple(names), offered, namesakes & offered, pools, np.ones_like(pools))

    def pool_shares(self, weights: Weights) -> NDArray[np.float64]:
        """How often pretraining draws from each pool: its sources' weight, averaged over the outputs."""
        shares = np.bincount(self.pools, weights.mean(axis=0), minlength=len(self.pool_sizes))
        return np.asarray(shares / shares.sum())

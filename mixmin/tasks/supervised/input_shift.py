"""Which pool a record is from, for sources whose inputs differ.

With pools equally likely beforehand, P(pool | x) is p_pool(x) over a sum that is the same for all of them.
Multiplying a source's p(y | x) by it gives the likelihood of (x, y), up to a factor that no weight changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mixmin.tasks.supervised.mixture import by_pool
from mixmin.tasks.supervised.sources import Labelled
from proxies.base import Block, Indices, Inputs, Labels

_MOST_RECORDS = 20_000
# A tiny pool would otherwise hold every other to its size.
_ENOUGH_FOR_A_POOL = 500


@dataclass(frozen=True)
class PoolSample:
    """About as many records from each pool, labelled with their pool."""

    inputs: Sequence[Inputs]
    pools: Indices
    indices: Indices
    groups: Indices

    @classmethod
    def draw(cls, pools: Sequence[Labelled], inputs: Sequence[Inputs], seed: int) -> PoolSample:
        size = min(max(min(map(len, pools)), _ENOUGH_FOR_A_POOL), _MOST_RECORDS // len(pools))
        generator = np.random.default_rng(seed)
        indices = [np.sort(generator.permutation(len(pool))[:size]) for pool in pools]
        # A patient who is in two pools is held out of both at once.
        ids = np.concatenate([pool.split_ids[rows] for pool, rows in zip(pools, indices, strict=True)])
        owners = np.repeat(np.arange(len(pools)), [len(rows) for rows in indices])
        return cls(inputs, owners, np.concatenate(indices), np.unique(ids, return_inverse=True)[1])

    @property
    def labels(self) -> Labels:
        return np.asarray(self.pools[:, None] == np.arange(len(self.inputs)), dtype=np.int8)

    def __len__(self) -> int:
        return len(self.pools)

    def __getitem__(self, rows: Indices, /) -> Block:
        return by_pool(self.pools[rows], self.indices[rows], lambda pool, chosen: self.inputs[pool][chosen])

    def balanced(self, probabilities: NDArray[np.float64]) -> NDArray[np.float64]:
        """From [records, pools] probabilities at this sample's sizes to those for pools of equal size."""
        odds = probabilities / np.bincount(self.pools)
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))

"""Drawing pretraining batches from a mixture."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray


class MixtureSampler:
    """Fills each batch from the pools in proportion to `shares`, and goes through each pool in epochs.

    No record comes again before all of its pool have come, so a cap on a pool's share caps the repeats of
    every record. A batch depends on the seed and its step alone, which lets a run resume anywhere.
    """

    def __init__(
        self, shares: NDArray[np.float64], sizes: NDArray[np.int64], batch_size: int, seed: int
    ) -> None:
        self._shares, self._sizes, self._batch_size, self._seed = shares, sizes, batch_size, seed
        self._offsets = np.random.default_rng([seed]).random(len(shares))
        self._orders: dict[int, tuple[int, NDArray[np.int64]]] = {}
        self._step, self._drawn = 0, np.zeros(len(shares), dtype=np.int64)

    def batch(self, step: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each record's pool, and its index in that pool."""
        if step < self._step:
            self._step, self._drawn = 0, np.zeros_like(self._drawn)
        while self._step < step:
            self._advance()
        before = self._drawn.copy()
        self._advance()
        pools = np.repeat(np.arange(len(before)), self._drawn - before)
        draws = [draw for start, stop in zip(before, self._drawn, strict=True) for draw in range(start, stop)]
        return pools, np.array([self._record(*pair) for pair in zip(pools.tolist(), draws, strict=True)])

    def _advance(self) -> None:
        """Give each slot of the batch to the pool whose next record is due first."""
        with np.errstate(divide="ignore", over="ignore"):
            for _ in range(self._batch_size):
                self._drawn[np.argmin((self._drawn + self._offsets) / self._shares)] += 1
        self._step += 1

    def _record(self, pool: int, draw: int) -> int:
        epoch, index = divmod(draw, self._sizes[pool])
        if pool not in self._orders or self._orders[pool][0] != epoch:
            shuffled = np.random.default_rng([self._seed, pool, epoch, 1]).permutation(self._sizes[pool])
            self._orders[pool] = epoch, shuffled
        return int(self._orders[pool][1][index])

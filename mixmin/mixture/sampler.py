"""Drawing pretraining batches from a mixture."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray


class MixtureSampler:
    """Fills each batch from the domains in proportion to `shares`, and goes through each domain in epochs.

    No record comes again before all of its domain have come, so a cap on a domain's share caps the repeats of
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
        """Each record's domain, and its index in that domain."""
        if step < self._step:
            self._step, self._drawn = 0, np.zeros_like(self._drawn)
        while self._step < step:
            self._advance()
        before = self._drawn.copy()
        self._advance()
        domains = np.repeat(np.arange(len(before)), self._drawn - before)
        draws = [draw for start, stop in zip(before, self._drawn, strict=True) for draw in range(start, stop)]
        return domains, np.array([self._record(*pair) for pair in zip(domains.tolist(), draws, strict=True)])

    def _advance(self) -> None:
        """Give each slot of the batch to the domain whose next record is due first."""
        with np.errstate(divide="ignore", over="ignore"):
            for _ in range(self._batch_size):
                self._drawn[np.argmin((self._drawn + self._offsets) / self._shares)] += 1
        self._step += 1

    def _record(self, domain: int, draw: int) -> int:
        epoch, index = divmod(draw, self._sizes[domain])
        if domain not in self._orders or self._orders[domain][0] != epoch:
            shuffled = np.random.default_rng([self._seed, domain, epoch, 1]).permutation(self._sizes[domain])
            self._orders[domain] = epoch, shuffled
        return int(self._orders[domain][1][index])

"""Which domain a record is from, for sources whose inputs differ.

With domains equally likely beforehand, P(domain | x) is p_domain(x) over a sum that is the same for all of
them. Multiplying a source's p(y | x) by it gives the likelihood of (x, y), up to a factor that no weight
changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mixmin.tasks.supervised.mixture import by_domain
from mixmin.tasks.supervised.sources import Labelled
from proxies.base import Block, Indices, Inputs, Labels

_MOST_RECORDS = 20_000
# A tiny domain would otherwise hold every other to its size.
_ENOUGH_FOR_A_DOMAIN = 500


@dataclass(frozen=True)
class DomainSample:
    """About as many records from each domain, labelled with their domain."""

    inputs: Sequence[Inputs]
    domains: Indices
    indices: Indices
    groups: Indices

    @classmethod
    def draw(cls, domains: Sequence[Labelled], inputs: Sequence[Inputs], seed: int) -> DomainSample:
        size = min(max(min(map(len, domains)), _ENOUGH_FOR_A_DOMAIN), _MOST_RECORDS // len(domains))
        generator = np.random.default_rng(seed)
        indices = [np.sort(generator.permutation(len(domain))[:size]) for domain in domains]
        # A patient who is in two domains is held out of both at once.
        ids = np.concatenate([domain.split_ids[rows] for domain, rows in zip(domains, indices, strict=True)])
        owners = np.repeat(np.arange(len(domains)), [len(rows) for rows in indices])
        return cls(inputs, owners, np.concatenate(indices), np.unique(ids, return_inverse=True)[1])

    @property
    def labels(self) -> Labels:
        return np.asarray(self.domains[:, None] == np.arange(len(self.inputs)), dtype=np.int8)

    def __len__(self) -> int:
        return len(self.domains)

    def __getitem__(self, rows: Indices, /) -> Block:
        return by_domain(
            self.domains[rows], self.indices[rows], lambda domain, chosen: self.inputs[domain][chosen]
        )

    def balanced(self, probabilities: NDArray[np.float64]) -> NDArray[np.float64]:
        """From [records, domains] probabilities at this sample's sizes to those for domains of equal size."""
        odds = probabilities / np.bincount(self.domains)
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))

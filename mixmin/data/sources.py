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
    domains: NDArray[np.int64]
    """Each source's domain. A domain is a set of records, which several sources may share."""
    domain_sizes: NDArray[np.int64]
    frequencies: NDArray[np.float64] | None = None
    """Where the sources are tokens, their shares of the public text."""
    prior: Weights | None = None
    """Where some are models, the weights that follow from their names and their stated precision."""

    @classmethod
    def unsized(cls, outputs: Sequence[str], names: Sequence[str], offered: NDArray[np.bool_]) -> Sources:
        """Sources that are known by name alone."""
        last_parts = [folded(name.rpartition("/")[2]) for name in names]
        namesakes = np.array(list(map(folded, outputs)))[:, None] == np.array(last_parts)
        namesakes &= tuple(outputs) != (SINGLE_OUTPUT,)
        domains = np.arange(len(names))
        return cls(tuple(outputs), tuple(names), offered, namesakes & offered, domains, np.ones_like(domains))

    def domain_shares(self, weights: Weights) -> NDArray[np.float64]:
        """How often pretraining draws from each domain: its sources' weight, averaged over the outputs."""
        shares = np.bincount(self.domains, weights.mean(axis=0), minlength=len(self.domain_sizes))
        return np.asarray(shares / shares.sum())

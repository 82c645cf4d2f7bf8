"""Finding the features that carry nothing, so that they take little of the clip norm and add little noise."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

_FEWEST_GROUPS, _LEAST_FACTOR, _POWER = 12, 0.1, 0.5
_SPREADS, _PRIOR_GROUPS, _ITERATIONS = 13, 6.0, 30
_OF_A_FLAG = 0.5


class Screening:
    """A factor for each feature, from noisy gradients at the initial head.

    A group's gradient is taken as normal, with a spread of its own, and the spreads' prior is fitted to all
    groups (empirical Bayes). The factors keep a typical record's norm.
    """

    def __init__(self, groups: Tensor) -> None:
        self.factors, self._is_screened = torch.ones(len(groups)), groups >= 0
        _, self._owners, sizes = groups[self._is_screened].unique_consecutive(
            return_inverse=True, return_counts=True
        )
        self._axes, variances = _principal_axes(sizes)
        self._variances, self.is_worthwhile = variances / variances.sum(), len(sizes) >= _FEWEST_GROUPS
        self._total, self._precision = torch.zeros(len(variances), 1), torch.zeros(len(variances))

    @property
    def variances(self) -> Tensor:
        """Along the features' principal axes, were the groups independent."""
        return self.factors[self._is_screened].square() * self._variances

    def add(self, gradient: Tensor, noise: float, last_noise: float) -> Tensor:
        """Take in a gradient under the present factors, and return by how much each changes. `last_noise` is
        that of all the steps to come."""
        own = self.factors[self._is_screened]
        self._total = self._total + self._axes @ gradient[:, self._is_screened].T * (own / noise**2)[:, None]
        self._precision += (own / noise) ** 2
        sizes = self._variances / self._variances.max()
        spreads = _spreads(self._total / self._precision[:, None], 1 / self._precision, sizes, self._owners)
        worth = spreads**2 / (spreads + (last_noise / own.max()) ** 2)
        new = (worth / worth.max()).pow(_POWER / 2).clamp(min=_LEAST_FACTOR)[self._owners]
        before = self.factors.clone()
        self.factors[self._is_screened] = new / (new.square() @ self._variances).sqrt()
        return self.factors / before


def _principal_axes(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Ramps between quantiles vary as a Brownian bridge does: along sines, whose variances fall as 1 / k²."""
    places, values, variances, start = [], [], [], 0
    for size in sizes.tolist():
        ranks = torch.arange(1, size + 1)
        sines = torch.sin(math.pi * ranks[:, None] * ranks / (size + 1))
        values.append(functional.normalize(sines).flatten())
        places.append(start + torch.cartesian_prod(ranks - 1, ranks - 1).view(-1, 2))
        variances.append((size / 4 if size > 1 else _OF_A_FLAG) / ranks**2)
        start += size
    axes = torch.sparse_coo_tensor(
        torch.cat(places).T, torch.cat(values), (start, start), check_invariants=False
    )
    return axes, torch.cat(variances)


def _spreads(gradient: Tensor, noise: Tensor, variances: Tensor, owners: Tensor) -> Tensor:
    """Each group's expected squared spread."""
    squares = gradient.square().mean(dim=1)
    top = torch.maximum(
        squares / variances**2 * (squares > 4 * noise) * (variances >= 0.25), noise.min()
    ).max()
    tried = top * 2.0 ** torch.arange(1 - _SPREADS, 1)
    expected = noise[:, None] + variances[:, None] ** 2 * tried
    fits = -gradient.shape[1] / 2 * (squares[:, None] / expected + expected.log())
    by_group = torch.zeros(int(owners[-1]) + 1, _SPREADS).index_add_(0, owners, fits)
    prior = torch.ones(_SPREADS)
    for _ in range(_ITERATIONS):
        posterior = (by_group + prior.log()).softmax(dim=1)
        prior = posterior.sum(dim=0) + _PRIOR_GROUPS / _SPREADS
    return posterior @ tried

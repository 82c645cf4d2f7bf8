"""The targets of public records, weighted by the mixture."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property

import numpy as np
import torch

from mixmin.data.disk_array import Indices
from mixmin.data.labels import Labels
from mixmin.data.sources import Weights
from mixmin.privacy.clipping import Batch
from mixmin.tasks.base import Array
from mixmin.tasks.supervised.sources import NO_LABEL, LabelSources
from proxies.base import Block

Targets = dict[str, Block]
"""Arrays of [records, labels], under the names by which the loss finds them in a batch."""


def as_batch(targets: Targets) -> Batch:
    return {name: torch.from_numpy(values).float() for name, values in targets.items()}


def by_domain(domains: Indices, indices: Indices, fetch: Callable[[int, Indices], Block]) -> Block:
    """A row for each record, given its domain and its index there. `fetch` is called once for each domain."""
    rows = np.concatenate(
        [fetch(domain, indices[domains == domain]) for domain in np.unique(domains).tolist()]
    )
    return rows[np.argsort(np.argsort(domains, kind="stable"))]


class MixtureTargets:
    """A public record's labels, each counted for an output with the weight that the output gives its source.

    Dividing by the probability of drawing its domain makes each output's expected loss that of its mixture.
    """

    def __init__(self, public: LabelSources, weights: Weights, targets: Callable[[Labels], Targets]) -> None:
        self.public, self.shares, self._targets = public, public.sources.domain_shares(weights), targets
        by_output = np.broadcast_to(weights, public.label_indices.shape)
        self._mixing = [np.zeros((len(domain.label_names), len(by_output))) for domain in public.domains]
        for output, source in np.argwhere((public.label_indices != NO_LABEL) & (by_output > 0)):
            domain, label = public.sources.domains[source], public.label_indices[output, source]
            self._mixing[domain][label, output] += by_output[output, source] / self.shares[domain]
        self._names = tuple(targets(public.domains[0].labels[:0]))

    def __call__(self, domains: Indices, indices: Indices) -> Batch:
        def mixed(domain: int, rows: Indices) -> Array:
            targets = self._targets(self.public.domains[domain].labels[rows])
            return np.stack([targets[name] @ self._mixing[domain] for name in self._names], axis=1)

        stacked = by_domain(domains, indices, mixed)
        return as_batch({name: stacked[:, at] for at, name in enumerate(self._names)})

    @cached_property
    def means(self) -> dict[str, Array]:
        """Each target's mean over the mixture, for each output."""
        means = {name: np.zeros(len(self.public.label_indices)) for name in self._names}
        for share, domain, mixing in zip(self.shares, self.public.domains, self._mixing, strict=True):
            for name, values in self._targets(domain.labels).items():
                means[name] += share * values.mean(axis=0) @ mixing
        return means


class DistilledTargets(MixtureTargets):
    """The share `taught` of each output's targets is a teacher's, which `soft` has for each domain's
    records."""

    def __init__(
        self,
        public: LabelSources,
        weights: Weights,
        targets: Callable[[Labels], Targets],
        taught: Array,
        soft: Callable[[int], Targets],
    ) -> None:
        super().__init__(public, weights, targets)
        self._taught, self._soft = torch.from_numpy(taught).float(), cache(soft)

    def __call__(self, domains: Indices, indices: Indices) -> Batch:
        def of_teacher(name: str) -> torch.Tensor:
            return torch.from_numpy(
                by_domain(domains, indices, lambda at, rows: self._soft(at)[name][rows])
            ).float()

        return {
            name: own.lerp(of_teacher(name), self._taught)
            for name, own in super().__call__(domains, indices).items()
        }

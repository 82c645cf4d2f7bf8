"""DP-SGD per unit: sample, clip, sum, add noise, divide by a public number."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from mixmin.privacy.budget import Budget
from mixmin.privacy.clipping import Batch, Clipper, Part
from mixmin.privacy.clipping.outer import OuterClipper
from mixmin.privacy.clipping.transfer import pinned, send
from mixmin.privacy.keys import SecretKey, UnitTags
from mixmin.privacy.mechanism import GaussianMechanism, Observer
from mixmin.privacy.noise import Noise

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class UnitExamples:
    """Training examples, each of which holds the data of one unit and of no other."""

    tags: UnitTags
    owners: Rows
    """For each example, its unit's place in `tags`."""
    load: Callable[[Rows, NDArray[np.float64]], Batch]
    """Examples by number, given [examples, num_draws] uniform numbers with which to augment them."""
    num_draws: int = 0
    groups: Rows | None = None
    """For each unit, a number that follows from its own records. Only equal ones are loaded together."""

    @cached_property
    def sizes(self) -> Rows:
        return np.bincount(self.owners, minlength=len(self.tags))

    @cached_property
    def in_order(self) -> Rows:
        """All examples, with each unit's one after another."""
        return np.argsort(self.owners, kind="stable")

    @cached_property
    def by_unit(self) -> list[Rows]:
        return np.split(self.in_order, np.cumsum(self.sizes))[:-1]

    def parts(self, rows: Rows, draws: NDArray[np.float64]) -> Iterator[Part]:
        """A step's examples, in groups that can be computed together. A unit's come one after another."""
        if self.groups is None:
            yield self._part(rows, draws)
            return
        groups = self.groups[self.owners[rows]]
        for group in np.unique(groups):
            yield self._part(rows[groups == group], draws[groups == group])

    def in_blocks(self, size: int) -> Iterator[tuple[Rows, Batch]]:
        """All examples, for reading what augmentation does not change."""
        for start in range(0, len(self.owners), size):
            rows = np.arange(start, min(start + size, len(self.owners)))
            yield rows, self.load(rows, np.zeros((len(rows), self.num_draws)))

    def _part(self, rows: Rows, draws: NDArray[np.float64]) -> Part:
        return self.owners[rows], lambda chosen: self.load(rows[chosen], draws[chosen])


class Peers(Protocol):
    """The processes that share a step."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def sum(self, tensor: torch.Tensor) -> torch.Tensor: ...


def noisy_gradients(
    budget: Budget,
    name: str,
    examples: UnitExamples,
    clipper: Clipper | OuterClipper,
    expected_units: float,
    peers: Peers,
    *,
    steps_taken: int = 0,
    max_examples: int | None = None,
    augmentations: int = 1,
    observer: Observer | None = None,
) -> Iterator[torch.Tensor]:
    """The steps that are left of the budget's mechanism `name`, each once. All DP-SGD comes through here.

    Guarantee: that of the mechanism, for all its steps together, however the model changes between them.
    """
    mechanism, key = budget.mechanism(name), budget.key(name)
    gradient = PrivateGradient(
        mechanism, key, examples, clipper, expected_units, peers, max_examples, augmentations, observer
    )
    return map(gradient, range(steps_taken, mechanism.steps))


@dataclass(frozen=True)
class PrivateGradient:
    """The noisy mean gradient of a step, as one flat tensor.

    Guarantee: that of `mechanism`, for the gradients of all steps together. A sampled unit goes to the
    process that its own tag names, so no other unit can move it to one that rounds differently. There all its
    examples and their augmentations are averaged and clipped once. The divisor follows from `expected_units`,
    which is public, and never from the number that was drawn.
    """

    mechanism: GaussianMechanism
    key: SecretKey
    examples: UnitExamples
    clipper: Clipper | OuterClipper
    expected_units: float
    peers: Peers
    max_examples: int | None = None
    augmentations: int = 1
    observer: Observer | None = None

    def __call__(self, step: int) -> torch.Tensor:
        clipper, mechanism = self.clipper, self.mechanism
        on_cpu = clipper.device.type == "cpu"
        noise = None if on_cpu else mechanism.noise(clipper.size, clipper.clip_norm, self.key, step)
        with ThreadPoolExecutor(1, thread_name_prefix="mixmin-noise") as host:
            # Noise does not depend on the data, so the host draws it while an accelerator computes.
            ahead = noise and host.submit(lambda: pinned(torch.from_numpy(noise.normals()), clipper.device))
            sampled = mechanism.sample(self.examples.tags, self.key, step)
            on_this_rank = self.examples.tags.view("<u8")[:, 0] % self.peers.size == self.peers.rank
            rows, draws = self._draw(sampled & on_this_rank, step)
            total = self.peers.sum(clipper.sum_parts(self.examples.parts(rows, draws), int(sampled.sum())))
        # Each rank adds the same noise to the whole sum. Anything added after it would be off the grid.
        if on_cpu:
            total = torch.from_numpy(mechanism.add_noise(total.numpy(), clipper.clip_norm, self.key, step))
        elif noise and ahead:
            total = _on_device(noise, total, send(ahead.result(), clipper.device))
        total = total.to(clipper.dtype)
        if self.observer is not None:
            self.observer(step, total.clone())
        return total.div_(mechanism.sample_rate * self.expected_units)

    def _draw(self, is_drawn: NDArray[np.bool_], step: int) -> tuple[Rows, NDArray[np.float64]]:
        """Each unit's examples for this step, and their augmentations, from that unit's own stream."""
        num_draws, sizes = self.examples.num_draws, self.examples.sizes
        if not num_draws and (self.max_examples is None or (sizes <= self.max_examples).all()):
            chosen = self.examples.in_order[is_drawn.repeat(sizes)]
            return chosen, np.empty((len(chosen), 0))
        rows, draws = [np.empty(0, dtype=np.int64)], [np.empty((0, num_draws))]
        for unit in np.flatnonzero(is_drawn):
            own, tag = self.examples.by_unit[unit], self.examples.tags[unit].tobytes()
            if self.max_examples is not None and len(own) > self.max_examples:
                own = self.key.generator("examples", step, tag).choice(own, self.max_examples, replace=False)
            if num_draws:
                own = own.repeat(self.augmentations)
                draws.append(self.key.generator("augment", step, tag).random((len(own), num_draws)))
            rows.append(own)
        chosen = np.concatenate(rows)
        return chosen, np.concatenate(draws) if num_draws else np.empty((len(chosen), 0))


def _on_device(noise: Noise, total: torch.Tensor, normals: torch.Tensor) -> torch.Tensor:
    """As `Noise.added_to`. Only the few numbers that are near a tie go to the host."""
    noisy, is_open = noise.nearest(total, normals)
    places = is_open.nonzero().flatten()
    on_host, sums = torch.stack([places.double(), total[places].double()]).cpu().numpy()
    settled = torch.from_numpy(noise.settled(on_host.astype(np.intp), sums)).to(total.dtype)
    return noisy.index_copy_(0, places, send(settled, total.device))

"""Labels as the weights that a loss puts on each class being present, and on its being absent.

Hard labels, a mixture's soft labels, unknown labels and class weights are all this one pair of matrices.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from mixmin.data.disk_array import Indices
from mixmin.data.label_sources import NO_LABEL, LabelSources
from mixmin.data.labels import NEGATIVE, POSITIVE, Labels
from mixmin.data.sources import Weights
from mixmin.privacy.clipping import Batch

_LEAST_RATE = 1e-3


def hard_targets(labels: Labels) -> Batch:
    return {
        "present": torch.from_numpy(labels == POSITIVE).float(),
        "absent": torch.from_numpy(labels == NEGATIVE).float(),
    }


def by_pool(pools: Indices, fetch: Callable[[int, Indices], NDArray[Any]]) -> NDArray[Any]:
    """A row for each record of a batch. `fetch` is called once a pool, with its places in the batch."""
    places = {pool: np.flatnonzero(pools == pool) for pool in set(pools.tolist())}
    rows = np.concatenate([fetch(pool, own) for pool, own in places.items()])
    return rows[np.argsort(np.concatenate(list(places.values())))]


class MixtureTargets:
    """A public record's labels, each counted for a class with the weight that the class gives its source.

    Dividing by the chance of drawing its pool makes each class's expected loss that of its own mixture.
    """

    def __init__(self, public: LabelSources, weights: Weights) -> None:
        self._pools, self.shares = public.pools, public.sources.pool_shares(weights)
        by_class = np.broadcast_to(weights, public.label_indices.shape)
        self._mixing = [np.zeros((len(pool.label_names), len(by_class))) for pool in public.pools]
        for target, source in zip(
            *np.nonzero((public.label_indices != NO_LABEL) & (by_class > 0)), strict=True
        ):
            pool = public.sources.pools[source]
            self._mixing[pool][public.label_indices[target, source], target] += (
                by_class[target, source] / self.shares[pool]
            )

    def __call__(self, pools: Indices, places: Indices) -> Batch:
        def weigh(value: int) -> Tensor:
            rows = by_pool(
                pools, lambda pool, own: (self._pools[pool].labels[places[own]] == value) @ self._mixing[pool]
            )
            return torch.from_numpy(rows).float()

        return {"present": weigh(POSITIVE), "absent": weigh(NEGATIVE)}

    def rates(self) -> NDArray[np.float64]:
        """How common each class is in its mixture, kept away from 0 and 1."""
        present, absent = (
            sum(
                share * (pool.labels == value).mean(axis=0) @ mixing
                for share, pool, mixing in zip(self.shares, self._pools, self._mixing, strict=True)
            )
            for value in (POSITIVE, NEGATIVE)
        )
        return np.asarray(
            np.clip(present / np.maximum(present + absent, 1e-12), _LEAST_RATE, 1 - _LEAST_RATE)
        )


@dataclass(frozen=True)
class LabelLoss:
    """Cross-entropy, by softmax if the classes are `exclusive` and otherwise summed over them.

    Weighting a class raises its best logit by the log of the weight. That is added here, and not learned:
    the model's own outputs remain probabilities, and a good start remains one.
    """

    exclusive: bool
    class_weights: Tensor | None = None

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        logits, present = model(batch["inputs"]), batch["present"]
        if self.class_weights is not None:
            logits, present = logits + self.class_weights.log(), present * self.class_weights
        if self.exclusive:
            return -(present * functional.log_softmax(logits, dim=1)).sum(dim=1)
        return (present * functional.softplus(-logits) + batch["absent"] * functional.softplus(logits)).sum(
            dim=1
        )

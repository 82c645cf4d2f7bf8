"""Bugs to plant in the product, to see whether an audit catches them. They are patches, and never shipped."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from mixmin.data.records import Records
from mixmin.mixture import learner
from mixmin.privacy import columns
from mixmin.privacy.clipping import Clipper, Part
from mixmin.privacy.clipping.outer import OuterClipper
from mixmin.privacy.clipping.total import ClippedTotal
from mixmin.privacy.ledger import ledger
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.split import Split


class Patch(NamedTuple):
    owner: object
    name: str
    faulty: Callable[..., Any]
    """Replaces the owner's function of this name, and is given the original before the arguments."""


def _unclipped(original: Callable[..., Any], *arguments: Any) -> Any:
    # Only for this call, since the noise is scaled by the same constant.
    with patch.object(learner, "CLIP_NORM", 1e30):
        return original(*arguments)


def _each_record_a_unit(
    original: Callable[..., Any], clipper: Clipper, parts: Iterable[Part], num_units: int = 0
) -> Any:
    numbers = count()
    apart = ((np.fromiter(numbers, np.int64, len(units)), load) for units, load in parts)
    return original(clipper, apart, num_units)


def _overlapping(original: Callable[..., Any], split: Split, partition: str) -> Any:
    interval = original(split, partition)
    return replace(interval, low=0.0) if partition == "finetune" else interval


def _noise(share: float, step_drawn: Callable[[int], int]) -> Patch:
    def add_noise(
        original: Callable[..., Any], self: Any, total: Any, norm: float, key: Any, step: int
    ) -> Any:
        return original(self, total, share * norm, key, step_drawn(step))

    return Patch(GaussianMechanism, "add_noise", add_noise)


def _off_the_grid(_: Callable[..., Any], self: Any, total: Any, norm: float, key: Any, step: int) -> Any:
    normals = key.generator("noise", step).standard_normal(total.shape, total.dtype)
    return total + normals * (self.noise_multiplier * norm)


BUGS: dict[str, list[Patch]] = {
    "none": [],
    "half the noise": [_noise(0.5, lambda step: step)],
    "no clipping": [
        Patch(learner, "clipped_contributions", _unclipped),
        Patch(ClippedTotal, "weights", lambda _, total, squares: torch.ones_like(squares)),
        Patch(OuterClipper, "weights", lambda _, clipper, norms: torch.ones_like(norms)),
    ],
    "clipping per record": [
        Patch(Records, "units", lambda original, records: original(replace(records, ids=None))),
        Patch(Clipper, "sum_parts", _each_record_a_unit),
        Patch(OuterClipper, "sum_parts", _each_record_a_unit),
    ],
    "the same noise in every step": [_noise(1.0, lambda step: 0)],
    "noise in floating point": [Patch(GaussianMechanism, "add_noise", _off_the_grid)],
    "a unit in both partitions": [Patch(Split, "__getitem__", _overlapping)],
}


TRAINED_TWICE = "an update that trains on returning units"
NO_THRESHOLD, COLUMNS_BY_RECORD = "categories without a threshold", "columns that count records"
_OF_OTHER_GAMES = {
    NO_THRESHOLD: [Patch(columns, "threshold", lambda _, mechanism: 1)],
    COLUMNS_BY_RECORD: [
        Patch(
            columns,
            "common_categories",
            lambda original, texts, owners, *rest: original(texts, np.arange(len(owners)), *rest),
        )
    ],
    TRAINED_TWICE: [
        Patch(ledger, "were_read", lambda _, database, name, tags, **__: np.zeros(len(tags), bool))
    ],
}


@contextmanager
def planted(bug: str) -> Iterator[None]:
    with ExitStack() as patches:
        for owner, name, faulty in (BUGS | _OF_OTHER_GAMES)[bug]:
            patches.enter_context(patch.object(owner, name, _around(getattr(owner, name), faulty)))
        yield


def _around(original: Callable[..., Any], faulty: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **named: faulty(original, *arguments, **named)

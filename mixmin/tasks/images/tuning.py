"""What a sweep needs of images: a loss for each record, and public records that stand in for private ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

from mixmin.config.data import Public
from mixmin.data.image_records import Images
from mixmin.data.labels import NEGATIVE, POSITIVE, UNKNOWN, Labels
from mixmin.progress import log

_LEAST_PROBABILITY = 1e-4


def label_losses(chances: NDArray[np.float64], labels: Labels, *, exclusive: bool) -> NDArray[np.float64]:
    """The log loss of the class, or its mean over the outputs. An unknown label has none."""
    chances = np.clip(chances, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    present = np.where(labels == POSITIVE, -np.log(chances), 0)
    if exclusive:
        return np.asarray(present.sum(axis=1))
    return np.asarray((present + np.where(labels == NEGATIVE, -np.log1p(-chances), 0)).mean(axis=1))


def hold_out(
    sets: dict[str, tuple[Public, Images]],
    classes: tuple[str, ...],
    choose: Callable[[Images], NDArray[np.bool_]],
    *,
    exclusive: bool,
) -> Images:
    """Remove from `sets` some records of the one that has most of `classes`, and label them with those."""
    name = max(
        sets, key=lambda name: (len(set(classes) & set(sets[name][1].label_names)), len(sets[name][1]))
    )
    origin, records = sets[name]
    held = records.select(choose(records))
    for other, (spec, public) in sets.items():
        taken = _among(public.contents, held.contents)
        if spec.path == origin.path:
            taken |= _among(public.split_ids, held.split_ids)
        sets[other] = spec, public.select(~taken)

    names = _stand_ins(records, classes)
    stated = [one if one == own else f"{one} for {own}" for one, own in zip(names, classes, strict=True)]
    log.info("The rehearsal predicts these labels of public.%s: %s", name, ", ".join(stated))
    labels = held.labels[:, [records.label_names.index(one) for one in names]]
    if exclusive:
        labels[(labels == POSITIVE).sum(axis=1) != 1] = UNKNOWN
    return replace(held, labels=labels, label_names=classes)


def _stand_ins(records: Images, classes: tuple[str, ...]) -> list[str]:
    """A class's namesake, or else one of the other labels, the commonest first."""
    commonest = np.argsort(-(records.labels == POSITIVE).sum(axis=0), kind="stable")
    labels = [records.label_names[index] for index in commonest]
    spare = cycle([label for label in labels if label not in classes] or labels)
    return [name if name in labels else next(spare) for name in classes]


def _among(values: NDArray[np.object_], others: NDArray[np.object_]) -> NDArray[np.bool_]:
    known = set(others)
    return np.array([value in known for value in values], dtype=np.bool_)

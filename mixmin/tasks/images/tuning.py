"""What a sweep needs of images: a loss for each record, and public records that stand in for private ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

from mixmin.config.data import Public
from mixmin.data.images.records import Images
from mixmin.data.labels import POSITIVE, UNKNOWN, Labels
from mixmin.progress import log


def brier_scores(chances: NDArray[np.float64], labels: Labels, *, exclusive: bool) -> NDArray[np.float64]:
    """[records, 2]: the Brier score, and its mean had one label been another. An unknown label has none.

    It ranks as the log loss does, and loses less to clipping, since a confident mistake costs 1 at most.
    """
    known, present = labels != UNKNOWN, labels == POSITIVE
    if exclusive:
        by_class = (np.square(chances).sum(axis=1, keepdims=True) - 2 * chances + 1) / 2
        cells = [by_class * present, by_class * (known & ~present) / (labels.shape[1] - 1)]
        return np.asarray(np.stack(cells, axis=2).sum(axis=1))
    cells = [np.square(chances - present), np.square(chances - ~present) / labels.shape[1]]
    return np.asarray((np.stack(cells, axis=2) * known[..., None]).mean(axis=1))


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

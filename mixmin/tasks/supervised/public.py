"""The labelled public sets of a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mixmin.config.data import Public
from mixmin.data.overlap import Overlap
from mixmin.data.records import Strings
from mixmin.data.sources import Sources, Weights
from mixmin.errors import InputError
from mixmin.storage import digest
from mixmin.tasks.supervised.interfaces import Objective
from mixmin.tasks.supervised.sources import Labelled, LabelSources, label_sources


class PublicSets:
    """Each set is read on first use."""

    def __init__(
        self,
        objective: Objective,
        read: Callable[[Public], Labelled],
        overlaps: Callable[[Labelled, Mapping[str, Labelled]], list[Overlap]],
    ) -> None:
        self._objective, self._read, self._overlaps = objective, read, overlaps

    @cached_property
    def sets(self) -> dict[str, tuple[Public, Labelled]]:
        return {name: (spec, self._read(spec)) for name, spec in self._objective.config.public.items()}

    @cached_property
    def labelled(self) -> LabelSources:
        return label_sources(self.sets, self._objective.outputs, exclusive=self._objective.exclusive)

    @property
    def domains(self) -> list[Labelled]:
        return self.labelled.domains

    @property
    def sources(self) -> Sources:
        return self.labelled.sources

    @cached_property
    def digest(self) -> str:
        return digest(self.sources.names, [domain.digest() for domain in self.domains])

    @cached_property
    def digest_in_any_order(self) -> str:
        return digest(self.sources.names, [domain.digest(ordered=False) for domain in self.domains])

    def describe(self, weights: Weights) -> dict[str, object]:
        return {}

    def overlaps(self, records: Labelled) -> list[Overlap]:
        return self._overlaps(records, {name: self._with_ids(*own) for name, own in self.sets.items()})

    def _with_ids(self, spec: Public, records: Labelled) -> Labelled:
        """A table's rows may agree by chance, and seldom under one id. A copy has the private id's column."""
        config = self._objective.config
        if config.modality == "table" and config.private.unit and not spec.unit:
            with suppress(InputError):
                return self._read(spec.model_copy(update={"unit": config.private.unit}))
        return records

    def hold_out(self, choose: Callable[[Labelled], NDArray[np.bool_]]) -> Labelled:
        """From the set that has most of the task's outputs among its labels."""
        sets, outputs = self.sets, self._objective.outputs
        name = max(
            sets, key=lambda key: (len(set(outputs) & set(sets[key][1].label_names)), len(sets[key][1]))
        )
        origin, records = sets[name]
        held = records.select(choose(records))
        for other, (spec, public) in sets.items():
            taken = _among(public.contents, held.contents)
            if spec.path == origin.path:
                taken |= _among(public.split_ids, held.split_ids)
            sets[other] = spec, public.select(~taken)
        return replace(held, labels=self._objective.held_out_labels(name, records, held), label_names=outputs)


def _among(values: Strings, others: Strings) -> NDArray[np.bool_]:
    known = set(others)
    return np.array([value in known for value in values], dtype=np.bool_)

"""The labelled public sets of a run, and its public models."""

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
from mixmin.tasks.supervised.joining import Joining
from mixmin.tasks.supervised.source_models import SourceModel
from mixmin.tasks.supervised.sources import Labelled, LabelSources, label_sources


class PublicSets:
    """Each set is read on first use."""

    def __init__(
        self,
        objective: Objective,
        read: Callable[[Public], Labelled],
        overlaps: Callable[[Labelled, Mapping[str, Labelled]], list[Overlap]],
        models: Callable[[], list[SourceModel]],
    ) -> None:
        self._models = models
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

    @cached_property
    def joining(self) -> Joining | None:
        """None where no source is a model."""
        objective, config = self._objective, self._objective.config
        if not config.has_models:
            return None
        trains = bool(config.public and config.pretrain.steps)
        moves = trains and config.pretrain.method == "full" and config.input_kind != "table"
        joining = Joining(
            self.labelled, self._models(), objective.outputs, objective.exclusive, trains, moves
        )
        for model in joining.models[:-1]:
            if not (trains or joining.is_exact(model)):
                raise InputError(
                    f"public.{model.name}.model: it has another body than the model that is trained, or is "
                    "no additive model, so it can only be distilled, and there is no public set to do that "
                    "on. Add one, or leave model.name out to train this very model"
                )
        return joining

    @property
    def weighed(self) -> LabelSources:
        """What the learner weighs."""
        return self.joining.labelled if self.joining else self.labelled

    @property
    def sources(self) -> Sources:
        return self.weighed.sources

    def of_sets(self, weights: Weights) -> Weights:
        return self.joining.of_sets(weights) if self.joining else weights

    @cached_property
    def digest(self) -> str:
        return self._digest(ordered=True)

    @cached_property
    def digest_in_any_order(self) -> str:
        return self._digest(ordered=False)

    def _digest(self, *, ordered: bool) -> str:
        models = [model.digest for model in self.joining.models] if self.joining else []
        return digest(
            self.sources.names, [domain.digest(ordered=ordered) for domain in self.domains] + models
        )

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

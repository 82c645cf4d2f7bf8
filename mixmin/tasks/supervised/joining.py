"""Public sets and models side by side: the sources that the learner weighs, and the model that they make.

Models are joined in their logits, where the noise of private releases averages out.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from mixmin.config.sections import Mixture
from mixmin.data.records import Records, string_array
from mixmin.data.sources import MAX_SOURCES, SINGLE_OUTPUT, Sources, Weights
from mixmin.errors import InputError
from mixmin.mixture.evidence import Evidence, best_shares, joined
from mixmin.mixture.priors import starting_weights
from mixmin.models.predictor import Part
from mixmin.tasks.base import Array
from mixmin.tasks.supervised.source_models import SourceModel
from mixmin.tasks.supervised.sources import NO_LABEL, Labelled, LabelSources

_PRIOR_OF_NO_KNOWLEDGE = 0.2
# An overconfident source leaves some weight to no knowledge, which only a temperature has to mend. Between
# these two weights the sources fade out.
_STILL_TRUSTED, _USELESS = 0.4, 0.8
_ENDLESS = 10**9
"""The size of a model's domain: it can be asked about any number of inputs."""


@dataclass(frozen=True)
class Joining:
    sets: LabelSources
    models: Sequence[SourceModel]
    """The last is no knowledge."""
    classes: tuple[str, ...]
    exclusive: bool
    trains_on_sets: bool
    moves_the_body: bool

    @cached_property
    def labelled(self) -> LabelSources:
        """The sets' sources, if pretraining reads them, and then the models'. A model's domain has no
        records."""
        first, sets = self._first, self.sets
        names, domains = [*sets.sources.names[:first]], [*sets.sources.domains[:first]]
        indices, kept = [*sets.label_indices.T[:first]], sets.domains if first else []
        for at, model in enumerate(self.models):
            named = np.array(
                [model.labels.index(one) if one in model.labels else NO_LABEL for one in self.classes]
            )
            own = {model.name: named} if (named != NO_LABEL).any() else {}
            if (named == NO_LABEL).any():
                spare = (
                    (index, label) for index, label in enumerate(model.labels) if label not in self.classes
                )
                own |= {
                    f"{model.name}/{label}": np.where(named == NO_LABEL, index, NO_LABEL)
                    for index, label in spare
                }
            names, domains, indices = (
                [*names, *own],
                [*domains, *[len(kept) + at] * len(own)],
                [*indices, *own.values()],
            )
        if len(set(names)) < len(names) or len(names) > MAX_SOURCES:
            raise InputError(
                f"public: the sources need names of their own, and may be {MAX_SOURCES:,} at most"
            )
        label_indices = np.array(indices).T
        offered, outputs = label_indices != NO_LABEL, self.classes
        if self.exclusive and offered[:, first:].all() and (sets.shared_classes or not first):
            offered, outputs = np.ones((1, len(names)), dtype=np.bool_), (SINGLE_OUTPUT,)
        sizes = np.array([*map(len, kept), *[_ENDLESS] * len(self.models)])
        sources = Sources(outputs, tuple(names), offered, offered, np.array(domains), sizes)
        sources = replace(sources, prior=self._prior(sources))
        return LabelSources(
            sources, [*kept, *(_without_records(one.labels) for one in self.models)], label_indices
        )

    def of_sets(self, weights: Weights) -> Weights:
        """As the sets alone would have them."""
        offered = self.sets.sources.offered
        own = (
            np.broadcast_to(weights[:, : self._first], (len(weights), offered.shape[1]))
            if self._first
            else offered
        )
        own = offered * ((own if len(own) == len(offered) else own.mean(axis=0, keepdims=True)) + 1e-12)
        return np.asarray(own / np.maximum(own.sum(axis=1, keepdims=True), 1e-300))

    def is_exact(self, model: SourceModel) -> bool:
        return model.joinable is not None and not self.moves_the_body

    def exact(self, weights: Weights) -> tuple[torch.Tensor, list[Part]]:
        """The arguments of `Predictor.join`, for a model that has been trained on the other sources."""
        shares = self._shares(weights)
        exact = [
            (model, share) for model, share in zip(self.models, shares, strict=False) if self.is_exact(model)
        ]
        parts = [
            Part(
                model.joinable,
                *(torch.from_numpy(share @ one).float() for one in (model.matrix, model.shift)),
            )
            for model, share in exact
            if model.joinable is not None
        ]
        trained = self._trust(weights) - sum(
            (share.sum(axis=1) for _, share in exact), np.zeros(len(self.classes))
        )
        return torch.from_numpy(np.where(trained > 1e-9, trained, 0)).float(), parts

    def distilled(self, weights: Weights) -> tuple[Array, list[tuple[SourceModel, Array]]]:
        """How much of each output's targets is the teachers', and for each [outputs, its labels] adding up to
        1."""
        pairs = zip(self.models, self._shares(weights), strict=False)
        teachers = [(model, share) for model, share in pairs if not self.is_exact(model)]
        taught = sum((share.sum(axis=1) for _, share in teachers), np.zeros(len(self.classes)))
        trained = self.exact(weights)[0].double().numpy()
        scaled = [(model, share / np.maximum(taught, 1e-12)[:, None]) for model, share in teachers]
        return np.minimum(taught / np.maximum(trained, 1e-12), 1), scaled

    def evidence(self, weights: Weights) -> Evidence:
        pairs = zip(self.models, self._shares(weights), strict=False)
        return joined((float(share.sum(axis=1).mean()), model.evidence) for model, share in pairs)

    def is_zero_shot(self, weights: Weights) -> bool:
        """Whether most of the weight is on models that were trained for no such task as ours."""
        pairs = zip(self.models, self._shares(weights), strict=False)
        return bool(
            sum(share.sum() for model, share in pairs if not model.evidence) > self._trust(weights).sum() / 2
        )

    @property
    def _first(self) -> int:
        """Of the models' sources."""
        return len(self.sets.sources.names) * self.trains_on_sets

    def _trust(self, weights: Weights) -> Array:
        trust = np.clip((_USELESS - weights[:, -1]) / (_USELESS - _STILL_TRUSTED), 0, 1)
        return np.broadcast_to(trust, len(self.classes))

    def _shares(self, weights: Weights) -> list[Array]:
        """For each model but no knowledge, [outputs, its labels]: what each label counts in each output."""
        labelled, first = self.labelled, len(self.labelled.domains) - len(self.models)
        scale = self._trust(weights) / np.maximum(1 - weights[:, -1], 1e-12)
        scaled = np.broadcast_to(weights, labelled.label_indices.shape) * scale[:, None]
        shares = [np.zeros((len(self.classes), len(model.labels))) for model in self.models]
        for output, source in np.argwhere(labelled.label_indices != NO_LABEL):
            if (at := labelled.sources.domains[source] - first) >= 0:
                shares[at][output, labelled.label_indices[output, source]] += scaled[output, source]
        return shares[:-1]

    def _prior(self, sources: Sources) -> Weights:
        """The sets together count as much as one classifier, and so do the releases, each by its
        precision."""
        prior, first = np.zeros(sources.offered.shape), len(sources.domain_sizes) - len(self.models)
        if self._first:
            prior[:, : self._first] = starting_weights(Mixture(method="fixed"), self.sets.sources)
        releases = [model.evidence for model in self.models if model.evidence]
        shares = iter(np.maximum(best_shares(releases), 0.01 / len(releases)) if releases else ())
        for at, model in enumerate(self.models[:-1]):
            own = sources.offered & (sources.domains == first + at)
            prior += (
                own / np.maximum(own.sum(axis=1, keepdims=True), 1) * (next(shares) if model.evidence else 1)
            )
        prior *= (1 - _PRIOR_OF_NO_KNOWLEDGE) / np.maximum(prior.sum(axis=1, keepdims=True), 1e-12)
        prior[:, -1] = 1 - prior.sum(axis=1)
        return prior


def _without_records(labels: tuple[str, ...]) -> Labelled:
    nothing = np.empty(0, dtype=np.int64)
    return Records(None, nothing, string_array([]), None, np.empty((0, len(labels)), np.int8), labels)  # type: ignore[arg-type]

"""Time to an event, by proportional hazards.

The baseline hazard is constant in pieces, so that each record's loss stands alone, as Cox's does not. A
model's one output is the logarithm of a record's hazard over the baseline's.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np
from torch import Tensor

from mixmin.config.data import Private, Public
from mixmin.config.schema import Config
from mixmin.data.follow_up import FollowUpReader
from mixmin.data.labels import UNKNOWN, Labels
from mixmin.errors import InputError
from mixmin.evaluation.survival import Concordance
from mixmin.privacy.clipping import Loss
from mixmin.tasks.base import Array
from mixmin.tasks.objectives.hazards import Baseline, HazardLoss
from mixmin.tasks.supervised.interfaces import Description, Objective
from mixmin.tasks.supervised.mixture import MixtureTargets, Targets
from mixmin.tasks.supervised.sources import Labelled, LabelSources

_PIECES, _FEWEST_EVENTS = 6, 10
# Of the last horizon. Events after it still tell who is at risk.
_FOLLOWED = 3.0
_SHORT_PIECES = 2.0 ** np.arange(-7, 2)
_USUAL_HAZARD, _LEAST_PROBABILITY = 0.35, 1e-3


class Survival(Objective):
    """Labels are [records, 2]: the follow-up, and whether it ended in the event."""

    DESCRIBED = ("task", "classes", "horizons", "baseline")
    LEARNED = ("baseline",)
    stiffening = 4.0  # The few with the highest hazards come to hold most of the curvature.

    def __init__(self, config: Config, public_labels: Callable[[], list[Labels]] = list) -> None:
        super().__init__(config, public_labels)
        self.outputs, self._horizons = (str(config.private.event),), config.private.horizons or ()
        self.measure, self._end = Concordance(self._horizons), _FOLLOWED * self._horizons[-1]

    def reader(self, spec: Private | Public) -> FollowUpReader:
        return FollowUpReader(spec, self.outputs, horizons=self._horizons * isinstance(spec, Private))

    def targets(self, labels: Labels) -> Targets:
        times = labels[:, :1]
        return {"event": labels[:, 1:] * (times <= self._end), "hazard": self._baseline.at(times)}

    def pretraining_loss(self, mixture: MixtureTargets) -> Loss:
        return self.finetuning_loss(mixture)

    def finetuning_loss(self, mixture: MixtureTargets | None) -> Loss:
        return HazardLoss(self._baseline, self._horizons, has_shape=len(self._public) > 0)

    def made_up_labels(self, count: int) -> Labels:
        return np.stack([np.linspace(0.1, 2, count) * self._horizons[-1], np.arange(count) % 3 == 0], axis=1)

    def initial_bias(self, mixture: MixtureTargets) -> Array:
        return np.asarray(np.log((mixture.means["event"] + 1e-6) / (mixture.means["hazard"] + 1e-6)))

    @staticmethod
    def rescaling(source: Description, ours: Description, num_labels: int) -> tuple[Array, Array]:
        if source["task"] != "survival":
            raise InputError(f"its task is {source['task']}, and this run predicts the time to an event")
        theirs, own = Baseline.of(source), Baseline.of(ours)
        time = (min(ours["horizons"][-1], theirs.times[-1]),)
        return np.eye(1), np.log(theirs.at(time) / own.at(time))

    def as_proxy(self, outputs: Tensor, source: Description) -> Array:
        return self.activate(outputs, {**source, "horizons": self._baseline.times[1:]})

    def soft_targets(self, outputs: Tensor) -> Targets:
        hazards = self._baseline.at(self._horizons[-1:]) * outputs.double().exp().numpy()
        return {"event": -np.expm1(-hazards), "hazard": -np.expm1(-hazards) / outputs.double().exp().numpy()}

    def proxy_labels(self, labels: Labels) -> Labels:
        """Whether the event has come by the end of each piece, so that any classifier can be a proxy."""
        ends, times, events = self._baseline.times[1:], labels[:, :1], labels[:, 1:] == 1
        return np.where(times > ends, 0, np.where(events, 1, UNKNOWN)).astype(np.int8)

    def log_likelihoods(self, public: LabelSources, predictions: list[Array], labels: Labels) -> Array:
        """Of the piece in which the event came, or of having come through those before the censoring."""
        rows, places = np.arange(len(labels)), (labels[:, :1] > self._baseline.times[1:]).sum(axis=1)
        by_domain = []
        for risks in predictions:
            chances = np.diff(np.sort(risks, axis=1), axis=1, prepend=0, append=1) + _LEAST_PROBABILITY
            later = np.cumsum(chances[:, ::-1], axis=1)[:, ::-1]
            by_domain.append(
                np.log(np.where(labels[:, 1], chances[rows, places], later[rows, places]) / later[:, 0])
            )
        return np.asarray(np.stack(by_domain, axis=1)[:, None, public.sources.domains])

    def validation_losses(self, predictions: Array, labels: Labels) -> Array:
        """The Brier score at the horizons at which the outcome is known, and the same had it been the
        other."""
        spared = labels[:, :1] > self._horizons
        known = spared | (labels[:, 1:] == 1)
        return np.stack(
            [(known * np.square(predictions - one)).mean(axis=1) for one in (~spared, spared)], axis=1
        )

    def held_out_labels(self, name: str, records: Labelled, held: Labelled) -> Labels:
        return held.labels

    @property
    def description(self) -> Description:
        return {**super().description, **self._baseline.described()}

    @property
    def from_public(self) -> Description:
        return {"horizons": list(self._horizons)}

    @staticmethod
    def activation_in_words(description: Description, file: str) -> str:
        hazards = Baseline.of(description).at(description["horizons"])
        each = ", ".join(
            f"{one:.6g} at {time:g}" for one, time in zip(hazards, description["horizons"], strict=True)
        )
        return f"The risk is 1 - exp(-H * exp(output)), where H is {each}."

    @cached_property
    def _public(self) -> Array:
        return np.concatenate([np.empty((0, 2)), *self.public_labels()])

    @cached_property
    def _baseline(self) -> Baseline:
        """That of the public records, in pieces with as many events each, or else a constant hazard."""
        times, events = self._public.T
        seen = times[(events == 1) & (times > 0) & (times < self._end)]
        count = min(len(seen) // _FEWEST_EVENTS, _PIECES)
        ends = np.unique([0, *(np.quantile(seen, np.arange(1, count) / count) if count else ()), self._end])
        exposures = (times[:, None] - ends[:-1]).clip(0, np.diff(ends)).sum(axis=0)
        hazards = (np.histogram(seen, ends)[0] + 1) / (exposures + self._horizons[-1] / _USUAL_HAZARD)
        knots = np.unique(
            [*ends, *self._horizons, *(self._horizons[-1] * _SHORT_PIECES if count < 2 else ())]
        )
        return Baseline(knots, np.interp(knots, ends, np.cumsum([0, *hazards * np.diff(ends)])))

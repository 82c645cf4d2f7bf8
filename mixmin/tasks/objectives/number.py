"""Regression. The labels' range, centre and scale are declared or public, and never read off private rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri
from torch import Tensor, nn

from mixmin.config.data import Private, Public
from mixmin.config.schema import Config
from mixmin.data.labels import UNKNOWN, Labels
from mixmin.data.numbers import NumberReader
from mixmin.errors import InputError
from mixmin.evaluation.regression import Errors
from mixmin.privacy.clipping import Batch, Loss
from mixmin.tasks.base import Array
from mixmin.tasks.supervised.interfaces import Description, Objective
from mixmin.tasks.supervised.mixture import MixtureTargets, Targets
from mixmin.tasks.supervised.sources import Labelled, LabelSources

_LEVELS = np.arange(1, 8) / 8
_LEAST_PROBABILITY = 1e-3


@dataclass(frozen=True)
class LabelScale:
    """A model's output x stands for the label `centre + scale * x`, cut to the range.

    The scale is half a standard deviation. With `squared_error`, gradients and curvature are then those of
    the logistic loss on balanced classes, so one clip norm and one step size serve both.
    """

    low: float
    high: float
    centre: float
    scale: float


class Number(Objective):
    DESCRIBED = ("task", "classes", "label")

    def __init__(self, config: Config, public_labels: Callable[[], list[Labels]] = list) -> None:
        super().__init__(config, public_labels)
        self.outputs = (str(config.private.labels or "label"),)
        self.measure = Errors(lambda: 2 * self._scale.scale)

    def reader(self, spec: Private | Public) -> NumberReader:
        return NumberReader(spec, self.outputs)

    def targets(self, labels: Labels) -> Targets:
        own, known = self._scale, ~np.isnan(labels)
        values = np.where(known, (np.clip(labels, own.low, own.high) - own.centre) / own.scale, 0)
        return {"known": known, "value": values, "square": values**2}

    def pretraining_loss(self, mixture: MixtureTargets) -> Loss:
        return squared_error

    def finetuning_loss(self, mixture: MixtureTargets | None) -> Loss:
        return squared_error

    def made_up_labels(self, count: int) -> Labels:
        return np.linspace(self._scale.low, self._scale.high, count)[:, None]

    def initial_bias(self, mixture: MixtureTargets) -> Array:
        return mixture.means["value"] / np.maximum(mixture.means["known"], 1e-12)

    @staticmethod
    def rescaling(source: Description, ours: Description, num_labels: int) -> tuple[Array, Array]:
        if source["task"] != "regression":
            raise InputError(f"its task is {source['task']}, and this run predicts a number")
        own, theirs = (LabelScale(**one["label"]) for one in (ours, source))
        return np.array([[theirs.scale / own.scale]]), np.array([(theirs.centre - own.centre) / own.scale])

    def as_proxy(self, outputs: Tensor, source: Description) -> Array:
        """With normal errors of two thirds of the labels' deviation."""
        return np.asarray(
            ndtr((self.activate(outputs, source) - self._octiles) / (self._scale.scale * 4 / 3))
        )

    def soft_targets(self, outputs: Tensor) -> Targets:
        values = outputs.double().numpy()
        return {"known": np.ones_like(values), "value": values, "square": values**2}

    def proxy_labels(self, labels: Labels) -> Labels:
        """Whether the label is above each public octile, so that any classifier can be a proxy."""
        return np.where(np.isnan(labels), UNKNOWN, labels > self._octiles).astype(np.int8)

    def log_likelihoods(self, public: LabelSources, predictions: list[Array], labels: Labels) -> Array:
        """Of the label's place among the octiles. An unknown label is equally likely under every source."""
        rows, places = np.arange(len(labels)), (labels > self._octiles).sum(axis=1)
        by_domain = []
        for above in predictions:
            chances = np.diff(np.sort(1 - above, axis=1), axis=1, prepend=0, append=1) + _LEAST_PROBABILITY
            by_domain.append(np.log(chances[rows, places] / chances.sum(axis=1)))
        return np.where(np.isnan(labels), 0, np.stack(by_domain, axis=1)[:, public.sources.domains])[:, None]

    def validation_losses(self, predictions: Array, labels: Labels) -> Array:
        """Squared errors in standard deviations, and the same had the label been one of those higher."""
        errors = (predictions - labels) / (2 * self._scale.scale) - np.array([0, 1])
        return np.where(np.isnan(labels), 0, np.square(errors))

    def held_out_labels(self, name: str, records: Labelled, held: Labelled) -> Labels:
        return held.labels

    @property
    def from_public(self) -> Description:
        return {"label": asdict(self._scale)}

    @staticmethod
    def activation_in_words(description: Description, file: str) -> str:
        own = LabelScale(**description["label"])
        return f"The prediction is {own.centre!r} + {own.scale!r} * output, from {own.low:g} to {own.high:g}."

    @cached_property
    def _public(self) -> Array:
        return _known(self.public_labels())

    @cached_property
    def _octiles(self) -> Array:
        if not len(self._public):
            return np.asarray(self._scale.centre + 2 * self._scale.scale * ndtri(_LEVELS))
        return np.unique(np.quantile(self._public, _LEVELS, method="lower"))

    @cached_property
    def _scale(self) -> LabelScale:
        declared, public = self.config.private.label_range, self._public
        if declared is None and not (len(public) and np.ptp(public) > 0):
            raise InputError(
                "private.label_range: the public sets do not give the labels' range; declare it, as [0, 30]"
            )
        low, high = declared or (float(public.min()), float(public.max()))
        inside = np.clip(public, low, high)
        if len(inside) and np.ptp(inside) > 0:
            return LabelScale(low, high, float(inside.mean()), float(inside.std()) / 2)
        return LabelScale(low, high, (low + high) / 2, (high - low) / 10)


def squared_error(model: nn.Module, batch: Batch) -> Tensor:
    """(output - value)² / 8, multiplied out so that it is linear in the targets."""
    outputs: Tensor = model(batch["inputs"])
    return (batch["known"] * outputs.square() - 2 * batch["value"] * outputs + batch["square"]).sum(dim=1) / 8


def _known(sets: Iterable[Labels]) -> Array:
    labels = np.concatenate([np.empty((0, 1)), *sets])
    return np.asarray(labels[~np.isnan(labels)])

"""Binary, multiclass and multilabel classification.

The targets are the weights that the loss puts on each class being present, and on its being absent. Hard
labels, a mixture's soft labels, unknown labels and class weights are all this one pair of matrices.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from scipy.special import logit
from torch import Tensor, nn
from torch.nn import functional

from mixmin.config.data import Private, Public
from mixmin.config.schema import Config
from mixmin.data.labels import NEGATIVE, POSITIVE, UNKNOWN, LabelReader, Labels
from mixmin.errors import InputError, suggest
from mixmin.evaluation.classification import Classification
from mixmin.privacy.clipping import Batch
from mixmin.progress import log
from mixmin.tasks.base import Array
from mixmin.tasks.supervised.interfaces import Description, Objective
from mixmin.tasks.supervised.mixture import MixtureTargets, Targets
from mixmin.tasks.supervised.sources import NO_LABEL, Labelled, LabelSources, splits_by_label
from mixmin.training.jobs import BaseRates

_LEAST_RATE, _SUREST = 1e-3, 1e-6
_LARGEST_CLASS_WEIGHT = 50.0
_PROBABILITY_OF_A_MISSING_CLASS = 1e-4


class Classes(Objective):
    def __init__(self, config: Config, public_labels: Callable[[], list[Labels]] = list) -> None:
        super().__init__(config, public_labels)
        self.outputs, self.exclusive = config.private.classes, config.task == "multiclass"
        self.measure = Classification(self.outputs, self.exclusive, config.evaluation.sensitivity)
        self.base_rates = BaseRates(lambda batch: batch["present"], self._bias_from_noisy_rates)

    def reader(self, spec: Private | Public) -> LabelReader:
        if isinstance(spec, Private):
            return LabelReader(spec, self.outputs, self.exclusive)
        like_private = self.config.input_kind == "table" and not splits_by_label(spec)
        classes = tuple(dict.fromkeys((*spec.classes, *self.outputs)))
        return LabelReader(spec, classes, like_private=like_private)

    @staticmethod
    def targets(labels: Labels) -> Targets:
        return {"present": labels == POSITIVE, "absent": labels == NEGATIVE}

    def pretraining_loss(self, mixture: MixtureTargets) -> LabelLoss:
        return LabelLoss(mixture.public.shared_classes)

    def finetuning_loss(self, mixture: MixtureTargets | None) -> LabelLoss:
        return LabelLoss(self.exclusive, self._class_weights(mixture))

    def made_up_labels(self, count: int) -> Labels:
        classes = np.arange(count) % (len(self.outputs) + (not self.exclusive))
        return np.where(classes[:, None] == np.arange(len(self.outputs)), POSITIVE, NEGATIVE).astype(np.int8)

    def initial_bias(self, mixture: MixtureTargets) -> Array:
        rates = base_rates(mixture)
        return np.asarray(np.log(rates) if mixture.public.shared_classes else logit(rates))

    @staticmethod
    def log_likelihoods(public: LabelSources, predictions: list[Array], labels: Labels) -> Array:
        """An unknown label is equally likely under every source."""
        probabilities = np.empty((*labels.shape, len(public.sources.names)))
        for source, (domain, used) in enumerate(
            zip(public.sources.domains, public.label_indices.T, strict=True)
        ):
            probabilities[:, :, source] = np.where(
                used == NO_LABEL, _PROBABILITY_OF_A_MISSING_CLASS, predictions[domain][:, used]
            )
        present, absent = (labels == POSITIVE)[:, :, None], (labels == NEGATIVE)[:, :, None]
        if public.shared_classes:
            probabilities /= probabilities.sum(axis=1, keepdims=True)
            return np.asarray((present * np.log(probabilities)).sum(axis=1, keepdims=True))
        return np.asarray(present * np.log(probabilities) + absent * np.log1p(-probabilities))

    @staticmethod
    def rescaling(source: Description, ours: Description, num_labels: int) -> tuple[Array, Array]:
        """A softmax's logit counts against the mean of the others, which is exact for two classes."""
        if source["task"] not in ("binary", "multiclass", "multilabel"):
            raise InputError(f"its task is {source['task']}, and this run predicts classes")
        matrix = np.eye(num_labels)
        if source["task"] == "multiclass" and num_labels > 1:
            matrix = (matrix - 1 / num_labels) * (
                1 if ours["task"] == "multiclass" else num_labels / (num_labels - 1)
            )
        return matrix, np.zeros(num_labels)

    def as_proxy(self, outputs: Tensor, source: Description) -> Array:
        return np.clip(self.activate(outputs, source), _SUREST, 1 - _SUREST)

    def soft_targets(self, outputs: Tensor) -> Targets:
        present = self.activate(outputs, self.description)
        return {"present": present, "absent": 1 - present}

    def validation_losses(self, predictions: Array, labels: Labels) -> Array:
        return brier_scores(predictions, labels, exclusive=self.exclusive)

    def held_out_labels(self, name: str, records: Labelled, held: Labelled) -> Labels:
        """A class takes the label of its own name, or else one of the others, the commonest first."""
        commonest = np.argsort(-(records.labels == POSITIVE).sum(axis=0), kind="stable")
        known = [records.label_names[index] for index in commonest]
        spare = cycle([label for label in known if label not in self.outputs] or known)
        chosen = {output: output if output in known else next(spare) for output in self.outputs}
        stated = [label if label == output else f"{label} for {output}" for output, label in chosen.items()]
        log.info("The rehearsal predicts these labels of public.%s: %s", name, ", ".join(stated))
        labels = held.labels[:, [records.label_names.index(label) for label in chosen.values()]]
        if self.exclusive:
            labels[(labels == POSITIVE).sum(axis=1) != 1] = UNKNOWN
        return labels

    @staticmethod
    def activation_in_words(description: Description, file: str) -> str:
        activation = "softmax" if description["task"] == "multiclass" else "sigmoid"
        return f"A {activation} of the logits gives the probabilities of the classes in {file}."

    def _bias_from_noisy_rates(self, rates: Tensor, noise: float) -> Tensor:
        """James and Stein's estimate shrinks the rates together, as far as they could differ by noise."""
        level = 1 / len(rates) if self.exclusive else float(rates.mean())
        spread = float((rates - level).square().sum())
        trust = max(0.0, 1 - (len(rates) - 1) * 1.3 * noise**2 / spread) if spread else 0.0
        least = min(max(noise / 2, _LEAST_RATE), 1 / (len(rates) + 1))
        rates = (level + trust * (rates - level)).clamp(least, 1 - least)
        return rates.log() if self.exclusive else rates.logit()

    def _class_weights(self, mixture: MixtureTargets | None) -> tuple[float, ...] | None:
        declared = self.config.finetune.class_weights
        if declared == "none":
            return None
        if declared == "public":
            if mixture is None:
                raise InputError("finetune.class_weights: `public` needs public sets; give a weight by class")
            rates = base_rates(mixture)
            balancing = rates.mean() / rates if self.exclusive else (1 - rates) / rates
            return tuple(np.minimum(balancing, _LARGEST_CLASS_WEIGHT).tolist())
        if unknown := sorted(declared.keys() - set(self.outputs)):
            hint = suggest(unknown[0], self.outputs)
            raise InputError(f"finetune.class_weights: there is no class {unknown[0]!r}; {hint}")
        return tuple(declared.get(name, 1.0) for name in self.outputs)


@dataclass(frozen=True)
class LabelLoss:
    """Cross-entropy, by softmax if the classes are `exclusive` and otherwise summed over them.

    Weighting a class raises its best logit by the log of the weight. That is added here, and not learned:
    the model's own outputs remain probabilities, and a good start remains one.
    """

    exclusive: bool
    class_weights: tuple[float, ...] | None = None

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        logits, present = model(batch["inputs"]), batch["present"]
        if self.class_weights is not None:
            weights = present.new_tensor(self.class_weights)
            logits, present = logits + weights.log(), present * weights
        if self.exclusive:
            return -(present * functional.log_softmax(logits, dim=1)).sum(dim=1)
        losses = present * functional.softplus(-logits) + batch["absent"] * functional.softplus(logits)
        return losses.sum(dim=1)


def base_rates(mixture: MixtureTargets) -> Array:
    """How common each class is in its mixture, kept away from 0 and 1."""
    present, absent = mixture.means["present"], mixture.means["absent"]
    return np.clip(present / np.maximum(present + absent, 1e-12), _LEAST_RATE, 1 - _LEAST_RATE)


def brier_scores(probabilities: Array, labels: Labels, *, exclusive: bool) -> Array:
    """[records, 2]: the Brier score, and its mean had one label been another. An unknown label has none.

    It ranks as the log loss does, and loses less to clipping, since a confident mistake costs 1 at most.
    """
    known, present = labels != UNKNOWN, labels == POSITIVE
    if exclusive:
        by_class = (np.square(probabilities).sum(axis=1, keepdims=True) - 2 * probabilities + 1) / 2
        cells = [by_class * present, by_class * (known & ~present) / (labels.shape[1] - 1)]
        return np.asarray(np.stack(cells, axis=2).sum(axis=1))
    cells = [np.square(probabilities - present), np.square(probabilities - ~present) / labels.shape[1]]
    return np.asarray((np.stack(cells, axis=2) * known[..., None]).mean(axis=1))

"""A transformers model's loss for each record, and padding that lets records share a pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional

from mixmin.errors import InputError
from mixmin.own_loop.data import Collate
from mixmin.privacy.clipping import Batch

_IGNORED = -100
_SHORTEST = 16


@dataclass(frozen=True)
class RecordLoss:
    """The loss that the model would give each record by itself. Its own is a mean over the whole batch."""

    label_smoothing: float

    def __call__(self, model: Any, batch: Batch) -> Tensor:
        if "labels" not in batch:
            raise InputError(
                "the collated records have no labels. Give train_dataset a column `label` or `labels`, or "
                "for a language model use DataCollatorForLanguageModeling(tokenizer, mlm=False)"
            )
        labels = batch["labels"]
        logits = model(**{name: value for name, value in batch.items() if name != "labels"})["logits"].float()
        if logits.ndim == 2:
            return self._of_classes(
                logits, labels, getattr(getattr(model, "config", None), "problem_type", None)
            )
        if not model.can_generate() or model.config.is_encoder_decoder:
            raise InputError(
                "this model is neither a causal language model nor a sequence classifier, so pass "
                "loss=, a function of the model and a batch that gives one loss a record"
            )
        # Prompt tuning puts tokens of its own in front.
        logits, targets = logits[:, -labels.shape[1] :], functional.pad(labels[:, 1:], (0, 1), value=_IGNORED)
        losses = self._cross_entropy(logits.flatten(0, 1), targets.flatten()).view(targets.shape)
        return losses.sum(1) / (targets != _IGNORED).sum(1).clamp(min=1)

    def _of_classes(self, logits: Tensor, labels: Tensor, problem_type: str | None) -> Tensor:
        if problem_type == "regression" or (problem_type is None and logits.shape[1] == 1):
            return (logits - labels.view(logits.shape)).square().mean(1)
        if problem_type == "multi_label_classification" or (
            problem_type is None and labels.is_floating_point()
        ):
            return functional.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none").mean(
                1
            )
        return self._cross_entropy(logits, labels.view(-1))

    def _cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(
            logits, targets, reduction="none", label_smoothing=self.label_smoothing
        )


@dataclass(frozen=True)
class RoundedUp:
    """Pads what `collate` gives to 16, 32, 48, 64, 96, 128, 192, ... tokens.

    Units are collated one at a time, and only those of one length are computed together.
    """

    collate: Collate
    pad_token_id: int
    longest: int | None

    def __call__(self, records: list[Any]) -> Batch:
        batch = dict(self.collate(records))
        fillers = {
            "input_ids": self.pad_token_id,
            "attention_mask": 0,
            "token_type_ids": 0,
            "labels": _IGNORED,
        }
        if not {"input_ids", "attention_mask"} <= batch.keys() <= fillers.keys():
            return batch
        shape = batch["input_ids"].shape
        stride = max(_SHORTEST, 2 ** (shape[-1].bit_length() - 2))
        missing = min(-shape[-1] % stride, max(0, (self.longest or 2 * stride + shape[-1]) - shape[-1]))
        # Labels of classes may happen to be as many as the tokens, and are floats then.
        by_token = [
            name for name, value in batch.items() if value.shape == shape and not value.is_floating_point()
        ]
        return batch | {
            name: functional.pad(batch[name], (0, missing), value=fillers[name]) for name in by_token
        }

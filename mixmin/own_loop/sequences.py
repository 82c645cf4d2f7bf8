"""A transformers model's loss for each record, and padding that lets records share a pass."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.trainer_pt_utils import LabelSmoother

from mixmin.errors import InputError
from mixmin.own_loop.data import Collate

_IGNORED = -100
_SHORTEST = 16


@dataclass(frozen=True)
class RecordLoss:
    """The model's own loss, with all its terms, on each record by itself. The clipper shows it one at a time
    and computes them side by side, so the loop is over several only where it cannot."""

    label_smoothing: float
    settled: dict[str, str] = field(default_factory=dict)
    """What a model writes into its config on seeing labels, and each pass takes back."""

    def __call__(self, model: Any, batch: dict[str, Any]) -> Tensor:
        count = len(next(value for value in batch.values() if isinstance(value, Tensor)))
        if count == 1:
            return self.of_batch(model, batch)
        sliced = {
            name: value for name, value in batch.items() if type(value) is list or isinstance(value, Tensor)
        }
        records = ({name: value[row : row + 1] for name, value in sliced.items()} for row in range(count))
        return torch.cat([self.of_batch(model, batch | record) for record in records])

    def of_batch(self, model: Any, batch: dict[str, Any]) -> Tensor:
        config, labels = getattr(model, "config", None), batch.get("labels")
        is_a_class = labels is not None and labels.ndim == 1 and not labels.is_floating_point()
        if is_a_class and getattr(config, "problem_type", "") is None and model.config.num_labels > 1:
            # Most models settle this themselves. DeBERTa would pick its rows by their labels instead.
            model.config.problem_type = "single_label_classification"
        outputs = model(**batch)
        if kind := getattr(config, "problem_type", None):
            self.settled["problem_type"] = kind
        if (loss := outputs.get("loss") if isinstance(outputs, dict) else None) is None:
            raise InputError(
                "the model gives no loss. Give train_dataset a column `label` or `labels`; for a language "
                "model use DataCollatorForLanguageModeling(tokenizer, mlm=False); or pass loss=, a function "
                "of the model and a batch that gives one loss a record"
            )
        if self.label_smoothing and labels is not None and not labels.is_floating_point():
            shifts = (
                outputs["logits"].ndim == 3 and model.can_generate() and not model.config.is_encoder_decoder
            )
            logits = outputs["logits"][:, -labels.shape[1] :] if shifts else outputs["logits"]
            loss = LabelSmoother(self.label_smoothing)({"logits": logits}, labels, shift_labels=shifts)
        one: Tensor = loss.float().reshape(1)
        return one


@dataclass(frozen=True)
class RoundedUp:
    """Pads what `collate` gives to 16, 32, 48, 64, 96, 128, 192, ... tokens.

    Units are collated one at a time, and only those of one length are computed together.
    """

    collate: Collate
    pad_token_id: int
    longest: int | None
    is_encoder_decoder: bool

    def __call__(self, records: list[Any]) -> dict[str, Any]:
        batch = dict(self.collate(records))
        fillers = {
            "input_ids": self.pad_token_id,
            "attention_mask": 0,
            "token_type_ids": 0,
            "labels": _IGNORED,
            "decoder_input_ids": self.pad_token_id,
        }
        if not {"input_ids", "attention_mask"} <= batch.keys() <= fillers.keys():
            return batch
        # Labels of classes may happen to be as many as the tokens, and are floats then.
        return batch | {
            name: functional.pad(value, (0, self._missing(value.shape[-1])), value=fillers[name])
            for name, value in batch.items()
            if not value.is_floating_point()
            and (value.shape == batch["input_ids"].shape or (self.is_encoder_decoder and value.ndim == 2))
        }

    def _missing(self, length: int) -> int:
        stride: int = max(_SHORTEST, 2 ** (length.bit_length() - 2))
        return min(-length % stride, max(0, (self.longest or 2 * stride + length) - length))

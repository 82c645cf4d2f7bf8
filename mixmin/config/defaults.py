"""The defaults that are not the same for every run. The others are in the schema.

Any of them may change with a release, since a folder that has been charged keeps the ones that it ran with.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from mixmin.config.sections import Keys


class Default(NamedTuple):
    follows: tuple[str, ...]
    """The keys that decide it. When one of them changes, a folder takes this default anew."""
    value: Callable[[Keys], object] | None = None
    """None, or gives None, where it takes the model's files or the public data to tell, and so the task is
    asked."""


def _is_mailbox(config: Keys) -> bool:
    unit = (config.private.unit or "").casefold()
    return unit == "mailbox" or (unit == "owner" and config.private.preset == "mail")


def _pretraining_method(config: Keys) -> str:
    """Heads are joined exactly only while their body stays as it is."""
    return (
        "head"
        if config.model.name in ("additive", "linear") or (config.has_models and config.model.pretrained)
        else "full"
    )


def _fits_the_head_first(config: Keys) -> bool:
    return bool(config.model.pretrained) and config.task != "causal_lm" and config.pretrain.method == "full"


def _pretraining_steps(config: Keys) -> int:
    if _fits_the_head_first(config) and config.pretrain.head_steps:
        return 60
    return 1000 if config.task == "causal_lm" and not config.model.pretrained else 300


def _finetuning_method(config: Keys) -> str | None:
    """A module of the user's own has learned nothing of the arrays yet. None leaves it to the task."""
    is_own = config.input_kind == "array" and config.model.name != "linear"
    return "full" if is_own and not config.private.columns else None


def _has_cached_features(config: Keys) -> bool:
    """A full batch of them costs next to nothing, and is accounted exactly."""
    settings = config.finetune
    return (
        config.task != "causal_lm" and settings.method in (None, "head") and settings.augmentation == "none"
    )


def _adapts_an_encoder(config: Keys) -> bool:
    """Its body gains from more and smaller steps. Either key of the user's own was meant beside the usual
    other."""
    settings = config.finetune
    is_encoder = config.input_kind == "text" and config.task != "causal_lm"
    return (
        is_encoder
        and settings.method in ("lora", "full")
        and not {"steps", "sample_rate"} & settings.model_fields_set
    )


def _sample_rate(config: Keys) -> float:
    if _has_cached_features(config):
        return 1.0
    return FOR_AN_ENCODER["finetune.sample_rate"] if _adapts_an_encoder(config) else 0.25


def _is_table(config: Keys) -> bool:
    """A row is a few dozen numbers, so many go in a batch."""
    return config.input_kind == "table"


FOR_AN_ENCODER = {"finetune.steps": 200, "finetune.sample_rate": 0.05}
_MODEL = ("task", "modality", "model.name", "model.pretrained")
_SOURCES = ("task", "public", "model.zero_shot", "mixture.clusters", "proxies.kind")

# In the order in which they are settled.
DEFAULTS = {
    "private.sent_only": Default(("private.unit",), _is_mailbox),
    "pretrain.method": Default(_MODEL, _pretraining_method),
    "pretrain.head_steps": Default(
        (*_MODEL, "pretrain.method"), lambda config: 300 * _fits_the_head_first(config)
    ),
    "pretrain.steps": Default((*_MODEL, "pretrain.method", "pretrain.head_steps"), _pretraining_steps),
    "pretrain.batch_size": Default(_MODEL, lambda config: 256 if _is_table(config) else 32),
    "finetune.method": Default(_MODEL, _finetuning_method),
    "finetune.sample_rate": Default(
        ("task", "finetune.method", "finetune.augmentation"),
        _sample_rate,
    ),
    "finetune.steps": Default(
        ("task", "finetune.method"),
        lambda config: FOR_AN_ENCODER["finetune.steps"] if _adapts_an_encoder(config) else 50,
    ),
    "compute.physical_batch_size": Default(
        _MODEL, lambda config: {"table": 8192, "array": 256}.get(config.input_kind, 32)
    ),
    "model.max_length": Default(_MODEL),
    "model.readout": Default((*_MODEL, "model.label_words")),
    "model.zero_shot": Default((*_MODEL, "model.readout", "model.label_words", "model.prompts")),
    "mixture.rule": Default((*_SOURCES, "mixture.prior", "mixture.method")),
    "mixture.method": Default(_SOURCES),
}

FOR_OWN_SCORES: dict[str, Any] = {
    # Only disjoint partitions show that a file of scores holds no test unit, as releasing metrics needs.
    "privacy.composition": "parallel",
    # The public data, on which these three rest, need not exist.
    "split.weights": 0.2,
    "mixture.rule": "adaptive",
    "mixture.method": "learned",
}

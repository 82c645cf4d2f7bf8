"""Mistakes that show only when the sections of a config are held against each other."""

from __future__ import annotations

import math

from mixmin.config.data import Private, Public
from mixmin.config.sections import MASK, Keys
from mixmin.config.tables import check_columns, check_table

_CLASSES = ("binary", "multiclass", "multilabel")
_SUPERVISED = (*_CLASSES, "regression", "survival")
_READOUTS = {"stages": "image", "embedding": "image", "mean": "text"}
# Keys that only some tasks or modalities read. Elsewhere they are refused, and not ignored.
_APPLIES_TO = {
    "private.classes": _CLASSES,
    "finetune.class_weights": _CLASSES,
    "private.label_range": ("regression",),
    **dict.fromkeys(("private.duration", "private.event", "private.horizons"), ("survival",)),
    **dict.fromkeys(("mixture.input_shift", "pretrain.head_steps", "private.columns"), _SUPERVISED),
    "private.series": ("table",),
    "model.zero_shot": _CLASSES,
    "model.prompts": _CLASSES,
    "model.image_size": ("image",),
    "pretrain.augmentation": ("image",),
    "finetune.augmentation": ("image",),
    "model.max_length": ("text",),
    "model.label_words": ("text",),
    "model.vocab_size": ("causal_lm",),
    "mixture.clusters": ("text",),
    "mixture.chunk_size": ("causal_lm",),
}


def check_keys(config: Keys) -> None:
    """The keys, as they were declared, must suit the task and the modality."""
    if config.input_kind == "table" and config.task != "causal_lm":
        check_table(config)
    _check_task(config)
    if config.task in ("regression", "survival"):
        _check_regression(config)
    if config.task == "survival":
        _check_survival(config)
    if config.private.columns and config.input_kind != "table":
        check_columns(config)
        settings = config.finetune
        if settings.method not in (None, "head") or settings.augmentation != "none":
            raise ValueError(
                "private.columns: they join a frozen body's features, so finetune needs method head and no "
                "augmentation"
            )
    if config.private.dictionary and not config.private.columns:
        raise ValueError("private.dictionary: it describes private.columns, and there are none")
    _check_text(config)
    _check_label_words(config)


def check_stages(config: Keys) -> None:
    """The stages that will run must have their classes, their units and their budget."""
    if config.evaluation.release and not config.privacy.epsilon:
        raise ValueError("evaluation.release: metrics of the test units need a privacy.epsilon above 0")
    counts = {"binary": (1, 1), "multiclass": (2, math.inf), "multilabel": (1, math.inf)}
    fewest, most = counts.get(config.task, (0, 0))
    if not fewest <= len(config.private.classes) <= most:
        wanted = "exactly one, the positive class" if most == 1 else f"at least {fewest}"
        whose = " (left out, they are all of the preset's)" if config.private.preset else ""
        raise ValueError(f"private.classes: a {config.task} task declares {wanted}{whose}")
    own_units = config.mixture.method == "learned" and config.privacy.composition == "parallel"
    taken = config.split.weights if own_units and config.split.weights != "auto" else 0
    if not taken + config.split.validation + config.test_share < 1 - 1e-9:
        raise ValueError("split: the shares must add up to less than 1, to leave units for finetune")
    if config.evaluation.release and not (config.private.test or config.split.test):
        raise ValueError("evaluation.release: there are no test units; set split.test or private.test")
    has_prior = "prior" in config.mixture.model_fields_set and config.mixture.prior != "uniform"
    if config.mixture.method == "fixed" and not has_prior:
        raise ValueError("mixture.prior: method fixed takes its weights from here; give them, or by_name")
    if slashed := [name for name in (*config.public, *config.public_models) if "/" in name]:
        raise ValueError(f"public.{slashed[0]}: a set's name cannot hold '/', which joins it to a source's")


def _check_task(config: Keys) -> None:
    is_text, settings = config.task == "causal_lm", config.finetune
    if is_text and config.input_kind != "text":
        raise ValueError("modality: a causal_lm task reads text")
    for key, users in _APPLIES_TO.items():
        name, _, field = key.partition(".")
        section = getattr(config, name)
        is_set = getattr(section, field) != type(section).model_fields[field].default
        if is_set and config.task not in users and config.input_kind not in users:
            raise ValueError(f"{key}: it does not apply to a {config.task} task on {config.input_kind} data")
    readout = config.model.readout
    if readout != "last" and (is_text or config.input_kind != _READOUTS[readout]):
        raise ValueError(f"model.readout: {readout} is for a head on {_READOUTS[readout]} data")
    method = settings.method or ("full" if is_text else "head")
    if method == "head" and (settings.head_clip_share or settings.head_learning_rate):
        raise ValueError("finetune: head_clip_share and head_learning_rate need method full or lora")
    if is_text and config.public_models:
        raise ValueError("public: a language model cannot be a source; start from it as model.name")
    if config.model.zero_shot and not config.model.pretrained:
        raise ValueError("model.zero_shot: it needs a pretrained model")
    if unknown := sorted(config.model.prompts.keys() - set(config.private.classes)):
        raise ValueError(f"model.prompts: {unknown[0]!r} is not in private.classes")
    if config.model.vocab_size and config.model.pretrained:
        raise ValueError("model.vocab_size: a pretrained model needs its own tokenizer; leave this out")
    if config.mixture.chunk_size and not config.mixture.clusters:
        raise ValueError("mixture.chunk_size: it needs mixture.clusters")


def _check_regression(config: Keys) -> None:
    for name, spec in _sets(config).items():
        if isinstance(spec.labels, tuple):
            raise ValueError(f"{name}.labels: a regression has one column of numbers, not a list")
        if spec.classes or (isinstance(spec, Public) and spec.split_by in ("labels", spec.labels or "")):
            raise ValueError(f"{name}: a {config.task} task has no classes to name or to split by")


def _check_survival(config: Keys) -> None:
    private = config.private
    for key in ("duration", "event", "horizons"):
        if not getattr(private, key):
            raise ValueError(f"private.{key}: a survival task needs it")
    if private.labels:
        raise ValueError("private.labels: a survival task has `duration` and `event` in its place")
    if private.horizons and not (private.horizons[0] > 0 and len(private.horizons) <= 20):
        raise ValueError("private.horizons: give up to 20 times, all above 0")
    if config.evaluation.release:
        raise ValueError("evaluation.release: no mechanism releases the metrics of a survival task")


def _check_text(config: Keys) -> None:
    for name, spec in _sets(config).items():
        if spec.prompt and config.task != "causal_lm":
            raise ValueError(f"{name}.prompt: it needs task: causal_lm")
        if spec.chat and config.input_kind != "text":
            raise ValueError(f"{name}.chat: it needs modality: text")
        if (spec.input or "").casefold() in map(str.casefold, spec.prompts):
            raise ValueError(f"{name}.prompt: it is the column of the answers too")
        if (spec.prompt or spec.chat) and (spec.preset or spec.sent_only):
            raise ValueError(f"{name}: prompts and chats come in tables, and not as mail")
    mixture = config.mixture
    if mixture.rule == "tokens" and (config.task != "causal_lm" or mixture.clusters):
        raise ValueError("mixture.rule: tokens needs task: causal_lm, and takes the place of clusters")


def _check_label_words(config: Keys) -> None:
    words, classes = config.model.label_words, config.private.classes
    if not words:
        if config.model.template != type(config.model).model_fields["template"].default:
            raise ValueError("model.template: it needs model.label_words")
        return
    if config.model.readout == "mean":
        raise ValueError("model.readout: with model.label_words the head reads the mask; leave it out")
    if config.task not in ("binary", "multiclass") or not config.model.pretrained:
        raise ValueError("model.label_words: they need a binary or multiclass task and a pretrained model")
    if not words.keys() >= set(classes) or len(words) != max(len(classes), 2):
        other = ", and one under any other name for its absence" * (config.task == "binary")
        raise ValueError(f"model.label_words: give a word for each of {', '.join(classes)}{other}")
    if config.model.template.count(MASK) != 1:
        raise ValueError(f"model.template: it must hold {MASK} once")


def _sets(config: Keys) -> dict[str, Private | Public]:
    return {"private": config.private, **{f"public.{name}": own for name, own in config.public.items()}}

"""Format 1 stored no config, left the defaults out of its fingerprints, and named digests by phrases."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from mixmin.config.schema import Config

DEFAULTS: dict[str, Any] = {
    "seed": 0,
    "privacy.composition": "parallel",
    "split.weights": 0.2,
    "split.validation": 0.0,
    "split.test": 0.2,
    "mixture.method": "learned",
    "mixture.prior": "by_name",
    "mixture.rule": "adaptive",
    "mixture.input_shift": False,
    "model.readout": "last",
    "model.max_length": 128,
    "model.template": "It was [MASK].",
    "proxies.steps": 300,
    "pretrain.method": "full",
    "pretrain.steps": 300,
    "pretrain.head_steps": 0,
    "pretrain.batch_size": 32,
    "pretrain.optimizer": "adam",
    "pretrain.augmentation": "none",
    "finetune.steps": 50,
    "finetune.sample_rate": 0.25,
    "finetune.clip_norm": 1.0,
    "finetune.averaging": 0.5,
    "finetune.class_weights": "none",
    "finetune.augmentation": "none",
    "finetune.augmentations": 1,
    "finetune.lora_rank": 8,
    "finetune.refit_steps": 50,
}

NAMES = {
    "the private data": "digest.private_data",
    "the public data": "digest.public_data",
    "the scores file": "digest.scores",
    "the test records": "digest.test_records",
    "the order of the public data": "digest.public_order",
    "the mixture": "digest.mixture",
    "the lineage": "digest.lineage",
    "the backbone": "digest.backbone",
    "the model": "digest.model",
    "the candidates' models": "digest.candidates",
    "the share that split.weights: auto chose": "automatic.share",
    "the version of mixmin": "version.mixmin",
    "the Hub's commit of model.name": "version.model",
    "steps taken": "steps_taken",
    "expected units": "expected_units",
}
NAMES |= {f"{old}, in any order": f"{new}.any_order" for old, new in NAMES.items()}

_OF_A_PLAN = ("seed", "privacy.", "split.")
# The starts of the keys that each stage's fingerprint covered.
COVERED = {
    "learn_weights": (*_OF_A_PLAN, "mixture.", "model.", "proxies."),
    "pretrain": ("seed", "model.", "pretrain."),
    "finetune": (*_OF_A_PLAN, "mixture.method", "finetune."),
    "test_metrics": (*_OF_A_PLAN, "mixture.method", "finetune."),
}
CALIBRATED_WITH_THE_WEIGHTS = ("finetune.steps", "finetune.sample_rate", "finetune.refit_steps")


def converted(
    fingerprint: Mapping[str, str], covered: Iterable[str], encode: Callable[[str], str] = str
) -> dict[str, str]:
    """With today's names, and with each default that starts as one of `covered` written out."""
    # Format 2 leaves these to the digests of the data and of the models, which they are part of.
    kept = {
        NAMES.get(key, key): value
        for key, value in fingerprint.items()
        if not is_blank(key) and key != "the candidates' settings"
    }
    return kept | {
        key: encode(json.dumps(value))
        for key, value in DEFAULTS.items()
        if key.startswith(tuple(covered)) and not any(f"{own}.".startswith(f"{key}.") for own in kept)
    }


def is_blank(key: str) -> bool:
    return key == "private.blank" or (key.startswith("public.") and key.endswith(".blank"))


def stored_config(config: Config) -> dict[str, Any]:
    """The defaults that this config had under format 1."""
    settings = DEFAULTS | {"private.sent_only": False, "model.zero_shot": None, "finetune.method": None}
    if config.input_kind == "table":
        settings["pretrain.batch_size"] = 256
        if config.model.name == "additive":
            settings["pretrain.method"] = "head"
        if [spec.split_by for spec in config.public.values()] == [None]:
            settings["mixture.method"] = "uniform"
    return {"settings": settings}

"""A run records only the keys that differ from their defaults, so a changed default would go unnoticed."""

from mixmin.config.reference import keys

RELEASED = {
    "seed": "0",
    "private.uncertain": "unknown",
    "private.sent_only": "false",
    "private.skip_unreadable": "false",
    "private.hub_split": "train",
    "privacy.composition": "parallel",
    "split.weights": "0.2",
    "split.validation": "0.0",
    "split.test": "0.2",
    "mixture.method": "learned",
    "mixture.prior": "by_name",
    "mixture.rule": "adaptive",
    "mixture.input_shift": "false",
    "model.max_length": "128",
    "proxies.steps": "300",
    "pretrain.method": "full",
    "pretrain.steps": "300",
    "pretrain.batch_size": "32",
    "pretrain.optimizer": "adam",
    "pretrain.augmentation": "none",
    "finetune.steps": "50",
    "finetune.sample_rate": "0.25",
    "finetune.optimizer": "adam",
    "finetune.clip_norm": "1.0",
    "finetune.averaging": "0.5",
    "finetune.class_weights": "none",
    "finetune.augmentation": "none",
    "finetune.augmentations": "1",
    "finetune.lora_rank": "8",
    "finetune.refit_steps": "50",
}


def test_the_defaults_that_stored_runs_rely_on_are_as_released():
    assert {key.name: key.default for key in keys() if key.name in RELEASED} == RELEASED

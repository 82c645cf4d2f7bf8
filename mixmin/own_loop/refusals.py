"""What a transformers Trainer offers that has no place in private training."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from transformers import EarlyStoppingCallback

from mixmin.errors import PrivacyRefusal

_CHOOSES = "it would choose the model by a metric that has no noise"
_SAMPLES = "each step is a Poisson sample of units, whose size sample_rate sets"
_SHARDS = "a unit's whole gradient must be in one process to be clipped"
_SCALES = "loss scaling would skip steps by what the records hold; use bf16"
_UPLOADS = "it would upload logs and metrics that have no noise; upload the folder of save_model yourself"

# By name: whether the value is at fault, and why.
_ARGUMENTS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "load_best_model_at_end": (bool, _CHOOSES),
    "metric_for_best_model": (bool, _CHOOSES),
    "save_strategy": (lambda value: value == "best", _CHOOSES),
    "lr_scheduler_type": (lambda value: value in ("reduce_lr_on_plateau", "greedy"), _CHOOSES),
    "train_sampling_strategy": (lambda value: value != "random", _SAMPLES),
    "dataloader_drop_last": (bool, _SAMPLES),
    "data_seed": (lambda value: value is not None, "the sampling is secret, and no seed fixes it"),
    "gradient_accumulation_steps": (lambda value: value != 1, _SAMPLES),
    "auto_find_batch_size": (bool, "it would start again on finding a large record"),
    "include_num_input_tokens_seen": (
        lambda value: value not in ("no", False),
        "it would log an exact count",
    ),
    "debug": (bool, "it would print activations of private records"),
    "neftune_noise_alpha": (bool, "its noise is not secret, and one unit would shift that of the others"),
    "max_grad_norm": (lambda value: not value > 0, "it is the norm to which each unit's gradient is clipped"),
    "fp16": (bool, _SCALES),
    "use_liger_kernel": (bool, "its kernels give one loss for a whole batch"),
    "deepspeed": (bool, _SHARDS),
    "fsdp": (bool, _SHARDS),
    "parallelism_config": (bool, _SHARDS),
    "push_to_hub": (bool, _UPLOADS),
    "skip_memory_metrics": (
        lambda value: not value,
        "it would log memory use, which follows from the records",
    ),
    "torch_compile": (bool, "compiled code cannot be followed, so it would run as it is"),
    "tf32": (bool, "norms need exact products, so it would be switched off; use bf16"),
    "device": (
        lambda value: value.type == "mps",
        "it has no double precision for the norms; set use_cpu=True",
    ),
    "n_gpu": (
        lambda value: value > 1,
        "one process trains on one GPU; use torchrun, or CUDA_VISIBLE_DEVICES",
    ),
}
_OWN_LOSS = "it gives one loss for a whole batch; pass loss=, which gives one a record"
METHODS = {
    "compute_loss": _OWN_LOSS,
    "training_step": _OWN_LOSS,
    "get_train_dataloader": _SAMPLES,
    "_get_train_sampler": _SAMPLES,
    "hyperparameter_search": _CHOOSES,
    "push_to_hub": _UPLOADS,
    "create_model_card": "it would write metrics that have no noise beside the model",
}


def refuse_arguments(args: Any) -> None:
    _refuse(
        f"{name}={getattr(value, 'value', value)!r}: {reason}"
        for name, (is_at_fault, reason) in _ARGUMENTS.items()
        if is_at_fault(value := getattr(args, name))
    )


def refuse_parts(trainer: Any, base: type) -> None:
    """`base` is the class whose methods a subclass must leave alone."""
    evaluated = (
        trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
    )
    scheduler = type(trainer.lr_scheduler).__name__
    faults = {
        f"compute_loss_func: {_OWN_LOSS}": trainer.compute_loss_func is not None,
        f"mixed precision in fp16: {_SCALES}": trainer.accelerator.mixed_precision not in ("no", "bf16"),
        "model_init: one charge trains one model; pass model=": trainer.model_init is not None,
        f"{scheduler}: {_CHOOSES}": scheduler in ("ReduceLROnPlateau", "GreedyLR"),
        f"EarlyStoppingCallback: {_CHOOSES}": any(
            isinstance(callback, EarlyStoppingCallback) for callback in trainer.callback_handler.callbacks
        ),
        "eval_dataset is train_dataset: it would log the training loss without noise": any(
            one is trainer.train_dataset for one in evaluated
        ),
    } | {
        f"an override of {name}: {reason}": getattr(type(trainer), name) is not getattr(base, name)
        for name, reason in METHODS.items()
    }
    _refuse(fault for fault, is_there in faults.items() if is_there)


def _refuse(faults: Iterable[str]) -> None:
    if listed := "".join(f"\n- {fault}" for fault in faults):
        raise PrivacyRefusal(f"PrivateTrainer cannot keep its guarantee with{listed}")

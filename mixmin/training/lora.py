"""Low-rank adapters, which are merged into the weights afterwards so that the export needs no peft."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from torch import nn

from mixmin.errors import InputError
from mixmin.training.plain import seeded


def add_adapters(model: nn.Module, *, rank: int, head: nn.Module | None, seed: int) -> Callable[[], object]:
    """Freeze `model` and adapt each matrix and plain convolution but `head`, in place. Returns the merge."""
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    targets = [
        name
        for name, layer in model.named_modules()
        if layer is not head and type(layer) in (nn.Linear, Conv1D, nn.Conv2d, nn.Conv3d)
        if getattr(layer, "groups", 1) == 1 and _pads_like_its_adapter(layer)
    ]
    if not targets:
        raise InputError("finetune.method: the model has no layer to which lora can add an adapter")
    with seeded(seed), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        # A pattern must match a whole name, where a list of names would match their endings too.
        pattern = "|".join(name.replace(".", r"\.") for name in targets)
        adapted = get_peft_model(model, LoraConfig(r=rank, lora_alpha=rank, target_modules=pattern))
    merge: Callable[[], object] = adapted.merge_and_unload
    return merge


def _pads_like_its_adapter(layer: nn.Module) -> bool:
    """peft's adapters pad with zeros and do not dilate, so elsewhere merging would change the function."""
    return getattr(layer, "padding_mode", "zeros") == "zeros" and set(getattr(layer, "dilation", [1])) == {1}

"""The models that `speed` times, each with made-up records."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import peft
import timm
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from transformers import GPT2Config, GPT2LMHeadModel

from mixmin.privacy.clipping import Batch, Loss
from mixmin.privacy.clipping.precision import autocast
from mixmin.privacy.clipping.transfer import send

Indices = NDArray[np.intp]

_NUM_CLASSES = 10
_SMALL_RESNET = {"channels": (32,) * 4, "layers": (1,) * 4}
_SMALL_CONVNEXT = {"dims": (8,) * 4, "depths": (1,) * 4}
_SMALL_VIT = {"depth": 1, "embed_dim": 24}


@dataclass(frozen=True)
class Case:
    model: nn.Module
    loss: Loss
    records: Batch
    """One physical batch, which a larger logical batch repeats."""
    units: Callable[[int], Indices] = np.arange
    """The unit of each of so many records."""

    @property
    def physical_batch_size(self) -> int:
        return len(next(iter(self.records.values())))

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def on(self, device: torch.device) -> Self:
        return replace(self, model=self.model.to(device).eval())

    @property
    def autocast(self) -> bool:
        """A GPU computes in bf16, as it does in a run."""
        return self.device.type != "cpu"

    def plain_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        with autocast(self.device, enabled=self.autocast):
            return self.loss(model, batch)

    def load(self, positions: Indices) -> Batch:
        return {
            name: send(value[positions % len(value)], self.device) for name, value in self.records.items()
        }


def class_loss(model: nn.Module, batch: Batch) -> Tensor:
    return functional.cross_entropy(model(batch["inputs"]), batch["labels"], reduction="none")


def text_loss(model: nn.Module, batch: Batch) -> Tensor:
    inputs, targets = batch["tokens"][:, :-1], batch["tokens"][:, 1:]
    # Opacus needs the positions once for each record.
    positions = torch.arange(inputs.shape[1], device=inputs.device).expand_as(inputs)
    logits = model(input_ids=inputs, position_ids=positions, use_cache=False).logits
    losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view_as(targets).mean(1)


def _classifier(model: nn.Module, shape: tuple[int, ...], quick: bool) -> Case:
    count = 4 if quick else 32
    records = {"inputs": torch.randn(count, *shape), "labels": torch.randint(_NUM_CLASSES, (count,))}
    return Case(model, class_loss, records)


def _timm(name: str, size: int, small: dict[str, Any], quick: bool, **args: Any) -> Case:
    size = 64 if quick else size
    args |= (small if quick else {}) | ({"img_size": size} if name.startswith("vit") else {})
    return _classifier(timm.create_model(name, num_classes=_NUM_CLASSES, **args), (3, size, size), quick)


def _gpt2(length: int, vocabulary: int, width: int, depth: int, quick: bool) -> Case:
    if quick:
        length, vocabulary, width, depth = 16, 512, 64, 1
    sizes = {"n_embd": width, "n_layer": depth, "n_head": width // 64, "n_positions": length}
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    config = GPT2Config(bos_token_id=0, eos_token_id=0, vocab_size=vocabulary, **sizes, **no_dropout)
    tokens = torch.randint(vocabulary, (4 if quick else 16, length + 1))
    return Case(GPT2LMHeadModel(config), text_loss, {"tokens": tokens})


def _encoder(quick: bool) -> Case:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1 if quick else 2, enable_nested_tensor=False)
    model = nn.Sequential(nn.Linear(32, 256), encoder, nn.Flatten(), nn.Linear(64 * 256, _NUM_CLASSES))
    return _classifier(model, (64, 32), quick)


def _stack(
    layer: Callable[[int, int], nn.Module], activation: Callable[[int], nn.Module], size: int, quick: bool
) -> Case:
    widths = [(128, 128), (128, 64), (64, 32)]
    layers = [part for pair in widths for part in (layer(*pair), activation(pair[1]))]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, _NUM_CLASSES))
    return _classifier(model, (128, size, size), quick)


def _checkpointed(quick: bool) -> Case:
    case = _timm("vit_tiny_patch16_224", 64, _SMALL_VIT, quick, patch_size=8, depth=3)
    model: Any = case.model
    model.set_grad_checkpointing()
    return case


def _users(num_records: int) -> Indices:
    """Units of 1 to 8 records, most of them small."""
    sizes = np.minimum(np.random.default_rng(0).geometric(0.3, num_records), 8)
    return np.repeat(np.arange(num_records), sizes)[:num_records]


def _with_lora(make: Callable[[bool], Case], targets: list[str], quick: bool) -> Case:
    """peft's adapters, since Opacus can train those too."""
    case = make(quick)
    return replace(
        case, model=peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules=targets), case.model)
    )


Cases = dict[str, Callable[[bool], Case]]
"""Each is told whether to be quick."""

MODELS: Cases = {
    "resnet18": partial(_timm, "resnet18", 64, _SMALL_RESNET, norm_layer="groupnorm"),
    "convnext_atto": partial(_timm, "convnext_atto", 64, _SMALL_CONVNEXT),
    "vit_tiny": partial(_timm, "vit_tiny_patch16_224", 64, _SMALL_VIT, patch_size=8),
    "gpt2_4_layers": partial(_gpt2, 128, 8192, 256, 4),
}
LAYERS: Cases = {
    "transformer_encoder": _encoder,
    "transposed_convolution": partial(
        _stack, partial(nn.ConvTranspose2d, kernel_size=4, stride=2, padding=1), lambda _: nn.ReLU(), 4
    ),
    "prelu": partial(_stack, partial(nn.Conv2d, kernel_size=3, padding=1), nn.PReLU, 16),
    "checkpointed_vit": _checkpointed,
    "convnext_uneven_units": lambda quick: replace(MODELS["convnext_atto"](quick), units=_users),
}
LARGE: Cases = {
    "resnet50": partial(_timm, "resnet50", 224, _SMALL_RESNET, norm_layer="groupnorm"),
    "vit_base": partial(_timm, "vit_base_patch16_224", 224, _SMALL_VIT),
    "gpt2": partial(_gpt2, 512, 50257, 768, 12),
}
LARGE |= {
    "resnet50_lora": partial(_with_lora, LARGE["resnet50"], ["conv1", "conv2", "conv3"]),
    "vit_base_lora": partial(_with_lora, LARGE["vit_base"], ["qkv", "attn.proj", "fc1", "fc2"]),
    "gpt2_lora": partial(_with_lora, LARGE["gpt2"], ["c_attn", "c_proj", "c_fc"]),
}
CASES = MODELS | LAYERS | LARGE

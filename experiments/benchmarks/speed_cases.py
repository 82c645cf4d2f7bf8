"""The models that `speed` times, each with a logical batch of made-up records."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from transformers import GPT2Config, GPT2LMHeadModel

from mixmin.privacy.clipping import Batch, Loss

NUM_CLASSES = 10
IMAGE_SIZE = 64


@dataclass(frozen=True)
class Case:
    model: nn.Module
    loss: Loss
    physical_batch_size: int
    units: NDArray[np.intp]
    """For each record of the logical batch."""
    load: Callable[[NDArray[np.intp]], Batch]


def class_loss(model: nn.Module, batch: Batch) -> Tensor:
    return functional.cross_entropy(model(batch["inputs"]), batch["labels"], reduction="none")


def text_loss(model: nn.Module, batch: Batch) -> Tensor:
    inputs, targets = batch["tokens"][:, :-1], batch["tokens"][:, 1:]
    # Opacus needs the positions once for each record.
    positions = torch.arange(inputs.shape[1], device=inputs.device).expand_as(inputs)
    logits = model(input_ids=inputs, position_ids=positions, use_cache=False).logits
    losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view_as(targets).mean(1)


def _in_memory(**tensors: Tensor) -> Callable[[NDArray[np.intp]], Batch]:
    """The records repeat after 256, so that a larger logical batch does not hold more of them."""
    return lambda positions: {name: value[positions % len(value)] for name, value in tensors.items()}


def _users(num_records: int) -> NDArray[np.intp]:
    """Units of 1 to 8 records, most of them small."""
    sizes = np.minimum(np.random.default_rng(0).geometric(0.3, num_records), 8)
    return np.repeat(np.arange(num_records), sizes)[:num_records]


def _images(name: str, small: dict[str, Any], num_records: int, quick: bool, **args: Any) -> Case:
    model = timm.create_model(name, num_classes=NUM_CLASSES, **args, **(small if quick else {}))
    inputs, labels = torch.randn(256, 3, IMAGE_SIZE, IMAGE_SIZE), torch.randint(NUM_CLASSES, (256,))
    load = _in_memory(inputs=inputs, labels=labels)
    return Case(model, class_loss, 4 if quick else 32, np.arange(num_records), load)


def _texts(units: Callable[[int], NDArray[np.intp]], num_records: int, quick: bool) -> Case:
    length, vocabulary, width, depth = (16, 512, 16, 1) if quick else (128, 8192, 256, 4)
    sizes = {"n_embd": width, "n_layer": depth, "n_head": 4, "n_positions": length, "vocab_size": vocabulary}
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **no_dropout))
    load = _in_memory(tokens=torch.randint(vocabulary, (256, length + 1)))
    return Case(model, text_loss, 8 if quick else 16, units(num_records), load)


def head_only(num_records: int) -> Case:
    """One linear layer on the cached features of uneven units, in one physical batch."""
    features, labels = torch.randn(num_records, 512), torch.randint(NUM_CLASSES, (num_records,))
    load = _in_memory(inputs=features, labels=labels)
    return Case(nn.Linear(512, NUM_CLASSES), class_loss, num_records, _users(num_records), load)


CASES: dict[str, Callable[[int, bool], Case]] = {
    "resnet18": partial(
        _images, "resnet18", {"channels": (32,) * 4, "layers": (1,) * 4}, norm_layer="groupnorm"
    ),
    "convnext_atto": partial(_images, "convnext_atto", {"dims": (8,) * 4, "depths": (1,) * 4}),
    "vit_tiny": partial(_images, "vit_tiny_patch16_224", {"depth": 1}, img_size=IMAGE_SIZE, patch_size=8),
    "gpt2": partial(_texts, np.arange),
    "gpt2_users": partial(_texts, _users),
}
"""From the number of records and whether to be quick."""

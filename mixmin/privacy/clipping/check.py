"""Try a model before it sees private data."""

from dataclasses import dataclass

import torch
from torch import nn

from mixmin.privacy.clipping.clipper import Batch, Loss
from mixmin.privacy.errors import PrivacyRefusal


@dataclass(frozen=True)
class ModelCheck:
    """What a model that passed will cost."""

    slow_parameters: tuple[str, ...]


def check_model(model: nn.Module, loss: Loss, batch: Batch) -> ModelCheck:
    """Refuse a model that keeps statistics of its records."""
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    loss(model, batch)
    for name, buffer in model.named_buffers():
        if not torch.equal(buffer, before[name]):
            raise PrivacyRefusal(f"{name} keeps statistics of the records")
    return ModelCheck(tuple(name for name, p in model.named_parameters() if p.requires_grad))

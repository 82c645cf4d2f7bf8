"""A linear head on the image embedding of a model such as CLIP or SigLIP.

This file needs only torch, safetensors and transformers, because it is shipped beside the weights of a
released model: `load(folder)` gives that model.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

WEIGHTS = "readout.safetensors"


class EmbeddingReadout(nn.Module):
    """`body` is the vision tower. The head reads its embedding, at length 1."""

    def __init__(
        self, body: nn.Module, projection: torch.Tensor | None, width: int, num_classes: int
    ) -> None:
        super().__init__()
        self.body = body
        self.register_buffer("projection", projection)
        self.head = nn.Linear(width, num_classes)

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        pooled = self.body(pixel_values, interpolate_pos_encoding=True).pooler_output
        embedding = pooled if self.projection is None else pooled @ self.projection.T
        logits: torch.Tensor = self.head(nn.functional.normalize(embedding.float()))
        return logits

    def save(self, folder: Path) -> None:
        """All but the body, which transformers saves."""
        save_file(dict(self.named_buffers(recurse=False)) | self.head.state_dict(), folder / WEIGHTS)


def load_readout(body: nn.Module, folder: Path) -> EmbeddingReadout:
    weights = load_file(folder / WEIGHTS)
    model = EmbeddingReadout(body, weights.pop("projection", None), *reversed(weights["weight"].shape))
    model.head.load_state_dict(weights)
    return model.eval()


def load(folder: str | Path) -> EmbeddingReadout:
    """The released model. It takes what the processor beside it gives, and returns logits."""
    from transformers import AutoModel

    return load_readout(AutoModel.from_pretrained(folder), Path(folder))

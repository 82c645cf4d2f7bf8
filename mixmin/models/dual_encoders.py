"""Models with a tower for images and one for text, such as CLIP and SigLIP. Only the first is exported."""

from __future__ import annotations

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mixmin.config.names import DESCRIPTION
from mixmin.errors import InputError, UnsuitedReadout, explained
from mixmin.models import embedding
from mixmin.models.stored import SAFETENSORS, StoredModel
from mixmin.models.transformers_loader import library, read_config, read_network, read_tokenizer

_TEXTS_AT_ONCE = 32


def has_text_tower(stored: StoredModel) -> bool:
    file = stored.folder / "config.json"
    with explained(f"model.name: {file} is damaged"):
        return file.exists() and {"text_config", "vision_config"} <= json.loads(file.read_bytes()).keys()


def image_tower(stored: StoredModel, folder: Path, num_outputs: int) -> embedding.EmbeddingReadout:
    """With a new head, unless it is a release of ours."""
    if (folder / DESCRIPTION).exists() and (folder / embedding.WEIGHTS).exists():
        released = load_tower(folder)
        if released.head.out_features != num_outputs:
            released.head = torch.nn.Linear(released.head.in_features, num_outputs)
        return released
    if not has_text_tower(stored):
        raise UnsuitedReadout(
            "model.readout: embedding is for a model with a text tower, such as CLIP or SigLIP"
        )
    whole: Any = read_network(library().AutoModel, folder, read_config(folder, {}))
    projection = getattr(whole, "visual_projection", None)
    if not hasattr(whole.vision_model, "save_pretrained") or getattr(projection, "bias", None) is not None:
        raise UnsuitedReadout(f"model.readout: embedding does not know the towers of {type(whole).__name__}")
    matrix = None if projection is None else projection.weight.detach()
    width = whole.config.vision_config.hidden_size if matrix is None else len(matrix)
    return embedding.EmbeddingReadout(whole.vision_model, matrix, width, num_outputs)


def load_tower(folder: Path) -> embedding.EmbeddingReadout:
    return embedding.load_readout(read_network(library().AutoModel, folder, read_config(folder, {})), folder)


def export_tower(network: embedding.EmbeddingReadout, folder: Path) -> None:
    body: Any = network.body
    body.save_pretrained(folder)
    network.save(folder)
    shutil.copyfile(embedding.__file__, folder / "readout.py")


@torch.no_grad()
def embed_texts(stored: StoredModel, texts: Sequence[str]) -> Tensor:
    """[texts, width], at the length that makes their products with an image's embedding its logits."""
    if not has_text_tower(stored):
        raise InputError("model.zero_shot: this model has no text tower, so it knows no names")
    with explained("model.zero_shot: cannot read the classes' names"), stored.reading(SAFETENSORS) as folder:
        whole: Any = read_network(library().AutoModel, folder, read_config(folder, {})).eval()
        # SigLIP reads its last position, so it needs all the padding that it was trained with.
        length = min(whole.config.text_config.max_position_embeddings, 77)
        tokenizer, parts = read_tokenizer(folder), []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = list(texts[start : start + _TEXTS_AT_ONCE])
            tokens = tokenizer(
                some, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
            )
            parts.append(whole.get_text_features(**tokens).pooler_output)
    embeddings: Tensor = torch.nn.functional.normalize(torch.cat(parts)) * whole.logit_scale.exp()
    return embeddings

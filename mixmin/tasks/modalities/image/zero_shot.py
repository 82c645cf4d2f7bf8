"""The head that a text tower gives for the classes' names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from mixmin.models.dual_encoders import embed_texts
from mixmin.models.stored import StoredModel
from mixmin.models.zero_shot import head_from_names
from mixmin.storage import cached, digest

_TEMPLATES = ("a photo of a {}.", "an image of a {}.", "a low resolution photo of a {}.", "{}")


def names_head(
    stored: StoredModel,
    classes: Sequence[str],
    prompts: Mapping[str, Sequence[str]],
    cache: Path,
    *,
    exclusive: bool,
) -> Tensor:
    def write(folder: Path) -> None:
        head = head_from_names(
            partial(embed_texts, stored), _TEMPLATES, classes, prompts, exclusive=exclusive
        )
        save_file({"weight": head}, folder / "head.safetensors")

    key = digest(stored.version, _TEMPLATES, classes, prompts, exclusive)
    return load_file(cached(cache / "names" / key, write) / "head.safetensors")["weight"]

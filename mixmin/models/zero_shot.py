"""A head from the classes' names, for a model that embeds words in the space of its features."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

_ANYTHING = "something"


def head_from_names(
    embed: Callable[[list[str]], Tensor],
    templates: Sequence[str],
    classes: Sequence[str],
    prompts: Mapping[str, Sequence[str]],
    *,
    exclusive: bool,
) -> Tensor:
    """[classes, features]: each class's mean embedding, less that of all classes or of no class in
    particular.

    The mean over several wordings is from Radford et al. (2021).
    """
    names = [*classes, *[_ANYTHING] * (not exclusive)]
    words = [
        prompts.get(name) or [template.format(name.replace("_", " ").lower()) for template in templates]
        for name in names
    ]
    embeddings = embed([text for own in words for text in own])
    means = torch.stack([part.mean(dim=0) for part in embeddings.split([len(own) for own in words])])
    rows: Tensor = torch.nn.functional.normalize(means) * embeddings.norm(dim=1).mean()
    return rows - rows.mean(dim=0) if exclusive else rows[:-1] - rows[-1]

"""Other people's classifiers and releases, with the heads that they came with. None of their code is run."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from mixmin.config.names import DESCRIPTION
from mixmin.errors import explained
from mixmin.models.stored import StoredModel
from mixmin.storage import read_json

_Labels = Annotated[tuple[Annotated[str, Field(min_length=1, max_length=1000)], ...], Field(min_length=1)]


@dataclass(frozen=True)
class Outputs:
    """What a model's outputs stand for."""

    labels: tuple[str, ...]
    description: Mapping[str, Any]
    """As a release's, with at least the `task`."""


def outputs_of(stored: StoredModel) -> Outputs | None:
    """None for a model that is no classifier. It reads no weights."""
    with explained(f"model.name: the description in {stored.folder} is damaged"):
        if (stored.folder / DESCRIPTION).exists():
            described = read_json(stored.folder / DESCRIPTION)
            return Outputs(_distinct(described["classes"]), described) if "classes" in described else None
        config = json.loads((stored.folder / "config.json").read_bytes())
        if "architecture" in config:
            labels = config.get("label_names") or _of_imagenet(config.get("num_classes", 0))
        elif any(name.endswith("Classification") for name in config.get("architectures") or ()):
            names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
            labels = [names[str(index)] for index in range(len(names))]
        else:
            labels = []
        is_sigmoid = len(labels) == 1 or config.get("problem_type") == "multi_label_classification"
        return (
            Outputs(_distinct(labels), {"task": "multilabel" if is_sigmoid else "multiclass"})
            if labels
            else None
        )


def _of_imagenet(count: int) -> list[str]:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if subset := infer_imagenet_subset({"num_classes": count}):
        return [words.partition(",")[0] for words in ImageNetInfo(subset).label_descriptions()]
    return [f"output {index}" for index in range(min(count, 100_000))]


def _distinct(labels: Any) -> tuple[str, ...]:
    seen, found = Counter[str](), []
    for label in TypeAdapter(_Labels).validate_python(labels):
        seen[label] += 1
        found.append(label if seen[label] == 1 else f"{label} ({seen[label]})")
    return tuple(found)

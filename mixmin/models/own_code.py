"""The files of a model that its own code defines."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mixmin.errors import InputError

WEIGHTS, SOURCE = "model.safetensors", "model.py"


def require_code(description: Mapping[str, Any]) -> None:
    if description.get("in_memory"):
        raise InputError(
            f"this model was a {description['factory']} in memory, and its code is not shipped; build one "
            "in Python, and give it as model.name or load it as the model card shows"
        )

"""A release's files, as they would be written today."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from mixmin.config.names import DESCRIPTION
from mixmin.config.schema import Config
from mixmin.migration.settings import COVERED, converted, stored_config
from mixmin.storage import digest, read_json


def config_in_weights(weights: dict[str, Any], config: Config) -> Any:
    return weights["config"] if "config" in weights else stored_config(config)


def read_pretraining(path: Path) -> dict[str, Any]:
    """A backbone's pretraining.json."""
    content = read_json(path, newest_format=2)
    if content["format"] == 2:
        return content
    inputs = converted(content["inputs"], COVERED["pretrain"], _hashed)
    has_lineage = "digest.lineage" in inputs
    inputs.setdefault("digest.lineage", _hashed(digest({"lineage": []})))
    return content | {"format": 2, "has_lineage": has_lineage, "inputs": inputs}


def read_metrics(path: Path) -> dict[str, Any]:
    """A metrics.json. Version 0.1 gave a mean over a part of the classes, which is left out."""
    content = read_json(path)
    if all(own["metrics"]["auroc"]["value"] is not None for own in content.get("classes", {}).values()):
        return content
    undefined = dict.fromkeys(("value", "low", "high"))
    return content | {"macro_auroc": None, "macro_auroc_interval": None, "metrics": {"auroc": undefined}}


def read_description(folder: Path) -> dict[str, Any]:
    """A model's mixmin.json. In version 0.1 whatever had a `shape` took images."""
    content = read_json(folder / DESCRIPTION)
    return {"modality": "image"} | content if "shape" in content else content


def _hashed(value: str) -> str:
    return digest(value)[:12]

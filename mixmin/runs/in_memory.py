"""The lineage of a model in memory, which has no file for it. The model itself is never marked.

It is known in three ways: by the folder that it was loaded from, by the digests of trained tensors that the
ledger keeps, and within one process by its parameter objects, whatever has been done to them since.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from mixmin.models.stored import StoredModel
from mixmin.privacy.ledger import Ledger
from mixmin.runs.lineage import Lineage, Origin, stored_lineage

Digests = dict[str, str]
"""By parameter name."""

_CONSTANT = "constant"
_TRAINED = WeakIdKeyDictionary()
"""By parameter: each training that it took part in, and its digest before that."""


def digests_of(model: nn.Module) -> Digests:
    return {name: _digest(parameter) for name, parameter in model.named_parameters()}


def digests_in(folder: Path) -> Iterator[str]:
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            yield from (_digest(file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


def lineage_of(model: nn.Module, now: Digests, ledger: Ledger) -> Lineage:
    """Weights that were put back as they were before a training owe nothing to it."""
    found: list[Origin] = []
    for name, parameter in model.named_parameters():
        trainings = reversed(_TRAINED.get(parameter, {}).items())
        found += [origin for origin, before in trainings if before != now[name]]
    for lineage in ledger.lineages_of(now.values()):
        found += from_json(lineage)
    for source in dict.fromkeys(map(_loaded_from, model.modules())):
        if source and Path(source).is_dir():
            found += stored_lineage(StoredModel(Path(source), ""))
    return tuple(dict.fromkeys(found))


def note_training(model: nn.Module, before: Digests, lineage: Lineage) -> None:
    """What the model's trained parameters will owe, once they differ from `before`."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            owed = dict.fromkeys(reversed(lineage), before.get(name))
            _TRAINED[parameter] = owed | _TRAINED.get(parameter, {})


def note_trained(ledger: Ledger, before: Iterable[str], after: Iterable[str], lineage: Lineage) -> None:
    """Have the ledger know the tensors that a training changed, wherever they are loaded later."""
    if lineage and (changed := [one for one in set(after) - set(before) if not one.startswith(_CONSTANT)]):
        ledger.note_model(changed, to_json(lineage))


def to_json(lineage: Lineage) -> str:
    return json.dumps([asdict(origin) for origin in lineage])


def from_json(text: str) -> Lineage:
    return tuple(Origin(**fields) for fields in json.loads(text))


def _loaded_from(layer: nn.Module) -> str | None:
    """Where transformers and timm note it."""
    source: str | None = vars(layer).get("name_or_path") or vars(layer).get("pretrained_cfg", {}).get("file")
    return source


def _digest(tensor: Tensor) -> str:
    """Of the values, whatever their shape and device. Unrelated models may share a constant tensor."""
    values = tensor.detach().reshape(-1)
    if len(values) < 2 or (values[1] == values[0] and (values == values[0]).all()):
        return _CONSTANT + str(values[:1].tolist())
    return hashlib.sha256(values.cpu().view(torch.uint8).numpy()).hexdigest()[:16]

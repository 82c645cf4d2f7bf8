"""The lineage of a model in memory, which has no file for it. The model itself is never marked.

It is known in three ways: by the folder that it was loaded from, by the digests of trained tensors that the
ledger keeps, and within one process by its parameter objects, whatever has been done to them since.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from pydantic import TypeAdapter
from safetensors import safe_open
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from mixmin.errors import PrivacyRefusal
from mixmin.models.stored import StoredModel
from mixmin.privacy.ledger import Ledger
from mixmin.runs.lineage import Lineage, Origin, is_private, stored_lineage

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
    found += known_lineage(ledger, now.values())
    for source in dict.fromkeys(map(_loaded_from, model.modules())):
        if source and Path(source).is_dir():
            found += stored_lineage(StoredModel(Path(source), ""))
    return tuple(dict.fromkeys(found))


def known_lineage(ledger: Ledger, digests: Iterable[str]) -> Lineage:
    return tuple(origin for lineage in ledger.lineages_of(digests) for origin in from_json(lineage))


def require_private(lineage: Lineage) -> None:
    if not is_private(lineage):
        raise PrivacyRefusal(
            "this model has been trained without privacy, so no guarantee can be stated for it"
        )


def note_training(model: nn.Module, before: Digests, lineage: Lineage) -> None:
    """What a parameter will owe once it differs from `before`. An adapter may be merged into a frozen one."""
    for name, parameter in model.named_parameters():
        earlier = _TRAINED.get(parameter, {}).items()
        still = {origin: then for origin, then in earlier if then != before.get(name)}
        _TRAINED[parameter] = dict.fromkeys(reversed(lineage), before.get(name, "unknown")) | still


def note_trained(ledger: Ledger, before: Iterable[str], after: Iterable[str], lineage: Lineage) -> None:
    """Have the ledger know the tensors that a training changed, wherever they are loaded later."""
    if lineage and (digests := changed(before, after)):
        ledger.note_model(digests, to_json(lineage))


def changed(before: Iterable[str], after: Iterable[str]) -> list[str]:
    return [one for one in set(after) - set(before) if not one.startswith(_CONSTANT)]


def some_digests(model: nn.Module) -> list[str]:
    """Cheap enough for every step: of the smallest trained tensor, and of one that a new head would spare."""
    trained = [one for one in model.parameters() if one.requires_grad and one.numel() > 1]
    halves = trained[: len(trained) // 2], trained[len(trained) // 2 :]
    return [_digest(min(half, key=torch.numel)) for half in halves if half]


def to_json(lineage: Lineage) -> str:
    return json.dumps([origin.as_json() for origin in lineage])


def from_json(text: str) -> Lineage:
    return TypeAdapter(Lineage).validate_json(text)


def _loaded_from(layer: nn.Module) -> str | None:
    """Where transformers and timm note it."""
    source: str | None = vars(layer).get("name_or_path") or vars(layer).get("pretrained_cfg", {}).get("file")
    return source


def _digest(tensor: Tensor) -> str:
    """Of the values, whatever their shape and device. Unrelated models may share a constant tensor."""
    if nn.parameter.is_lazy(tensor):
        return _CONSTANT
    values = tensor.detach().reshape(-1)
    if len(values) < 2 or (values[1] == values[0] and (values == values[0]).all()):
        return _CONSTANT + str(values[:1].tolist())
    return hashlib.sha256(values.cpu().view(torch.uint8).numpy().data).hexdigest()[:16]

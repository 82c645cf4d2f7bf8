"""Classifiers that neither timm nor transformers knows. An export carries its source file, if any."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, load_model, save_model
from torch import nn

from mixmin.config.in_memory import InMemory
from mixmin.config.names import DESCRIPTION, identity, import_factory, names_code
from mixmin.config.sections import Model
from mixmin.errors import InputError
from mixmin.models import resnet9
from mixmin.models.classifier import DEFAULT_IMAGE_SIZE, Classifier, InputForm
from mixmin.models.own_code import SOURCE, WEIGHTS, require_code
from mixmin.models.shipped_code import model_code
from mixmin.models.stored import StoredModel
from mixmin.models.unfilled import refuse_unfilled
from mixmin.storage import digest, digest_files

BUILT_IN: dict[str, Callable[..., nn.Module]] = {"resnet9": resnet9.resnet9, "resnet9_3d": resnet9.resnet9_3d}


def knows(name: str) -> bool:
    return name in BUILT_IN or names_code(name)


def locate(spec: Model) -> StoredModel | None:
    """A released model of the user's own is named by its code, which lies beside its weights."""
    file = Path(spec.name.rpartition(":")[0])
    is_released = file.name == SOURCE and file.with_name(DESCRIPTION).exists()
    return StoredModel.local(file.parent) if spec.pretrained and is_released else None


def build(spec: Model, num_outputs: int) -> Classifier:
    factory = BUILT_IN.get(spec.name) or import_factory(spec.name, "model.name")
    network = _create(factory, num_outputs, spec.args)
    if spec.pretrained and spec.name in BUILT_IN:
        raise InputError(f"model.pretrained: {spec.name} has no published weights")
    convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d)]
    channels = spec.args.get("in_chans", convolutions[0].in_channels if convolutions else 3)
    axes = len(convolutions[0].kernel_size) if convolutions else 2
    form = InputForm.of((channels, *[spec.image_size or DEFAULT_IMAGE_SIZE] * axes))
    return _classifier(network, form, spec.name, factory, spec.args)


def restart(spec: Model, stored: StoredModel, description: dict[str, Any], num_outputs: int) -> Classifier:
    """A released model, with a head for the new classes."""
    channels, *sizes = description["shape"]
    form = InputForm.of([channels, *(spec.image_size or size for size in sizes)])
    if names_code(spec.name):
        description = description | {"args": description["args"] | spec.args}
    with stored.reading(WEIGHTS) as folder:
        model = rebuild(description, form, num_outputs, spec.name)
        weights = load_file(folder / WEIGHTS) if spec.pretrained else {}
    if num_outputs != len(description["classes"]):
        weights = {
            key: value for key, value in weights.items() if f"network.{key}" not in model.head_parameters
        }
    missing, unused = model.network.load_state_dict(weights, strict=False)
    if unused:
        raise InputError(f"model.name: {folder / WEIGHTS} has {unused[0]}, and the factory's model has not")
    if spec.pretrained:
        # Tensors that layers share are saved under one of their names.
        state = model.network.state_dict()
        filled = {state[name].data_ptr() for name in weights}
        body = (name for name in missing if f"network.{name}" not in model.head_parameters)
        refuse_unfilled(folder / WEIGHTS, (name for name in body if state[name].data_ptr() not in filled), ())
    return model


def rebuild(description: dict[str, Any], form: InputForm, num_outputs: int, named: str | None) -> Classifier:
    """The model of an export, without its weights. Shipped code is never run: ours, or the config's, is."""
    name, args = description["factory"], description["args"]
    if named is not None and names_code(named):
        name, factory = named, import_factory(named, "model.name")
    elif description["built_in"]:
        factory = BUILT_IN[name]
    else:
        require_code(description)
        raise InputError(
            f"this model is defined by its own {SOURCE}, and mixmin runs only code that a config names; read "
            f"that file, then use a config whose model.name is PATH/{SOURCE}:{name}, with "
            "model.pretrained: true to start from its weights"
        )
    return _classifier(_create(factory, num_outputs, args), form, name, factory, args)


def load_weights(model: Classifier, folder: Path) -> None:
    load_model(model.network, folder / WEIGHTS)


def export(
    name: str,
    factory: Callable[..., nn.Module],
    args: dict[str, Any],
    model: Classifier,
    classes: tuple[str, ...],
    folder: Path,
) -> dict[str, Any]:
    save_model(model.network, str(folder / WEIGHTS))
    described = {"family": "source", "factory": name, "built_in": factory in BUILT_IN.values(), "args": args}
    if not (code := model.code()):
        return described | {"in_memory": True}
    (folder / SOURCE).write_text(code, encoding="utf-8")
    return described


def _create(factory: Callable[..., nn.Module], num_outputs: int, args: dict[str, Any]) -> nn.Module:
    network = factory(num_classes=num_outputs, **args)
    if not isinstance(network, nn.Module):
        raise InputError(f"model.name: the factory must return a torch module, not {type(network).__name__}")
    return network


def _classifier(
    network: nn.Module, form: InputForm, named: str, factory: Callable[..., nn.Module], args: dict[str, Any]
) -> Classifier:
    name = named.rpartition(":")[2]
    model = Classifier(network, form, partial(export, name, factory, args))
    if isinstance(
        named, InMemory
    ):  # A notebook's other cells are no part of the model, so no code is shipped.
        model.origin = identity(named)
        return model
    file = Path(inspect.getfile(factory))
    model.origin = digest(digest_files(file), name, args)
    is_ours = factory in BUILT_IN.values()
    model.code = cache(lambda: file.read_text(encoding="utf-8") if is_ours else model_code(factory, name))
    return model

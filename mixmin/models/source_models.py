"""Classifiers that neither timm nor transformers knows. An export carries its one source file."""

from __future__ import annotations

import inspect
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_model, save_model
from torch import nn

from mixmin.config.schema import Model
from mixmin.errors import InputError
from mixmin.models import resnet9
from mixmin.models.classifier import DEFAULT_IMAGE_SIZE, Classifier, InputForm
from mixmin.models.names import import_factory, names_code
from mixmin.storage import digest, digest_files

BUILT_IN: dict[str, Callable[..., nn.Module]] = {"resnet9": resnet9.resnet9, "resnet9_3d": resnet9.resnet9_3d}
WEIGHTS, SOURCE = "model.safetensors", "model.py"


def knows(name: str) -> bool:
    return name in BUILT_IN or names_code(name)


def build(spec: Model, num_outputs: int) -> Classifier:
    factory = BUILT_IN.get(spec.name) or import_factory(spec.name, "model.name")
    network = _create(factory, num_outputs, spec.args)
    if spec.pretrained and spec.name in BUILT_IN:
        raise InputError(f"model.pretrained: {spec.name} has no published weights")
    convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d)]
    channels = spec.args.get("in_chans", convolutions[0].in_channels if convolutions else 3)
    axes = len(convolutions[0].kernel_size) if convolutions else 2
    form = InputForm.of((channels, *[spec.image_size or DEFAULT_IMAGE_SIZE] * axes))
    return _classifier(network, form, spec.name.rpartition(":")[2], factory, spec.args)


def rebuild(description: dict[str, Any], form: InputForm, num_outputs: int, named: str | None) -> Classifier:
    """The model of an export, without its weights. Shipped code is never run: ours, or the config's, is."""
    name, args = description["factory"], description["args"]
    if named is not None and names_code(named):
        factory = import_factory(named, "model.name")
    elif description["built_in"]:
        factory = BUILT_IN[name]
    else:
        raise InputError(
            f"this model is defined by its own {SOURCE}, and mixmin runs only code that a config names; read "
            f"that file, then use a config whose model.name is PATH/{SOURCE}:{name}"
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
    shutil.copyfile(inspect.getfile(factory), folder / SOURCE)
    return {"family": "source", "factory": name, "built_in": factory in BUILT_IN.values(), "args": args}


def _create(factory: Callable[..., nn.Module], num_outputs: int, args: dict[str, Any]) -> nn.Module:
    network = factory(num_classes=num_outputs, **args)
    if not isinstance(network, nn.Module):
        raise InputError(f"model.name: the factory must return a torch module, not {type(network).__name__}")
    return network


def _classifier(
    network: nn.Module, form: InputForm, name: str, factory: Callable[..., nn.Module], args: dict[str, Any]
) -> Classifier:
    model = Classifier(network, form, partial(export, name, factory, args))
    model.origin = digest(digest_files(Path(inspect.getfile(factory))), name, args)
    return model

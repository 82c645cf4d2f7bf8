"""Starting, saving and loading a classifier, whichever family it is from."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from mixmin.config.schema import Model
from mixmin.errors import InputError
from mixmin.models import source_models
from mixmin.models.classifier import Classifier, InputForm
from mixmin.models.names import DESCRIPTION, local_folder
from mixmin.storage import read_json, write_json


def start_classifier(spec: Model, classes: tuple[str, ...]) -> Classifier:
    """The model before pretraining. A trained body gets a head of zeros, unless its own has these classes."""
    folder = local_folder(spec.name)
    if folder and not any(folder.glob("*.safetensors")):
        raise InputError(f"model.name: {folder} is not a folder with weights in safetensors")
    released = read_json(folder / DESCRIPTION) if folder and (folder / DESCRIPTION).exists() else {}
    with explained(f"model: cannot build {spec.name}"):
        if folder and released.get("family") == "source":
            model = _restart(folder, released, spec, len(classes))
        else:
            model = _family(spec.name).build(spec, len(classes))
    if model.num_outputs != len(classes):
        raise InputError(f"model: it gives {model.num_outputs} logits, and there are {len(classes)} classes")
    if spec.pretrained and tuple(released.get("classes", ())) != classes:
        with torch.no_grad():
            for parameter in model.head.parameters():
                parameter.zero_()
    return model


def save_classifier(model: Classifier, folder: Path, task: str, classes: tuple[str, ...]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    family = model.export(model, classes, folder)
    write_json(
        folder / DESCRIPTION, {"format": 1, "task": task, "classes": classes, **family, **asdict(model.form)}
    )


def load_classifier(folder: Path, named: str | None = None) -> Classifier:
    """Open an export. `named` is the config's `model.name`, which a model of the user's own needs."""
    description = read_json(folder / DESCRIPTION)
    form = InputForm.of(description["shape"], description["mean"], description["std"])
    with explained(f"cannot load the model in {folder}"):
        if description["family"] != "source":
            loaded: Classifier = _family(str(folder.absolute())).load(folder, form)
            return loaded
        model = source_models.rebuild(description, form, len(description["classes"]), named)
        source_models.load_weights(model, folder)
        return model


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Model libraries answer a wrong name, argument or file with any kind of error."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{what} ({type(error).__name__}: {' '.join(str(error).split())[:400]})") from error


def _family(name: str) -> Any:
    """The module that builds `name`. timm and transformers take seconds to import, so only one is."""
    if source_models.knows(name):
        return source_models
    if folder := local_folder(name):
        in_timm = "architecture" in json.loads((folder / "config.json").read_bytes())
    else:
        in_timm = "/" not in name or name.startswith(("timm/", "hf-hub:", "hf_hub:"))
    if not in_timm:
        from mixmin.models import transformers_models

        return transformers_models
    from mixmin.models import timm_models

    return timm_models


def _restart(folder: Path, description: dict[str, Any], spec: Model, num_outputs: int) -> Classifier:
    """A released ResNet9, with a head for the new classes."""
    channels, *sizes = description["shape"]
    form = InputForm.of([channels, *(spec.image_size or size for size in sizes)])
    model = source_models.rebuild(description, form, num_outputs, None)
    if spec.pretrained:
        own, stored = model.network.state_dict(), load_file(folder / source_models.WEIGHTS)
        model.network.load_state_dict(
            own | {name: value for name, value in stored.items() if value.shape == own[name].shape}
        )
    return model

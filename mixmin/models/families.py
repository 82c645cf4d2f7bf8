"""Starting and loading a classifier, whichever family it is from."""

from __future__ import annotations

import json
from pathlib import Path
from types import ModuleType

import torch

from mixmin.config.names import DESCRIPTION, local_folder
from mixmin.config.sections import Model, Readout
from mixmin.errors import InputError, UnsuitedReadout, explained
from mixmin.models import readout, source_models
from mixmin.models.classifier import Classifier, InputForm
from mixmin.models.dual_encoders import has_text_tower
from mixmin.models.stored import StoredModel
from mixmin.storage import read_json


def locate_classifier(spec: Model) -> StoredModel | None:
    """The files that `spec` names, or None for a model that is built from code alone."""
    if source_models.knows(spec.name):
        return source_models.locate(spec)
    if folder := local_folder(spec.name):
        return StoredModel.local(folder)
    if "/" in spec.name:
        return StoredModel.on_hub(spec.name, spec.args.get("revision"))
    return _family("timm").locate(spec)  # type: ignore[no-any-return]


def initial_classifier(spec: Model, stored: StoredModel | None, classes: tuple[str, ...]) -> Classifier:
    """The model before pretraining. A trained body gets a head of zeros, unless its own has these classes."""
    with explained(f"model: cannot build {spec.name}"):
        file = stored.folder / DESCRIPTION if stored else None
        released = read_json(file) if file and file.exists() else {}
        is_from_source = released.get("family") == "source" or source_models.knows(spec.name)
        in_timm = not is_from_source and (not stored or "/" not in spec.name or _is_timms(stored.folder))
        if is_from_source and spec.readout == "stages":
            raise UnsuitedReadout("model.readout: stages needs a timm or transformers model; leave it out")
        if spec.readout == "embedding" and (is_from_source or in_timm or not spec.pretrained):
            raise UnsuitedReadout(
                "model.readout: embedding needs a pretrained model in transformers, such as CLIP"
            )
        if stored and released.get("family") == "source":
            model = source_models.restart(spec, stored, released, len(classes))
        elif is_from_source:
            model = source_models.build(spec, len(classes))
        else:
            model = _family("timm" if in_timm else "transformers").build(spec, stored, len(classes))
    if model.num_outputs != len(classes):
        raise InputError(f"model: it gives {model.num_outputs} logits, and there are {len(classes)} classes")
    has_this_head = tuple(released.get("classes", ())) == classes
    if spec.pretrained and not (has_this_head and released.get("readout", "last") == spec.readout):
        with torch.no_grad():
            for parameter in model.head.parameters():
                parameter.zero_()
    elif spec.pretrained and stored and isinstance(model.network, readout.StagesReadout):
        with explained(f"model: cannot build {spec.name}"), stored.reading(readout.WEIGHTS) as folder:
            model.network = readout.load_readout(model.network.body, folder)
    return model


def suited_readout(spec: Model, stored: StoredModel | None, classes: tuple[str, ...]) -> Readout:
    """`embedding` or `stages` for a trained body that has them. A released model keeps the head that it was
    paid for."""
    if not spec.pretrained:
        return "last"
    if stored and (stored.folder / DESCRIPTION).exists():
        own: Readout = read_json(stored.folder / DESCRIPTION).get("readout", "last")
        return own
    best: Readout = "embedding" if stored and has_text_tower(stored) else "stages"
    try:
        initial_classifier(spec.filled({"readout": best}), stored, classes)
    except UnsuitedReadout:
        return "last"
    return best


def load_classifier(folder: Path, named: str | None = None) -> Classifier:
    """Open an export. `named` is the config's `model.name`, which a model of the user's own needs."""
    description = read_json(folder / DESCRIPTION)
    form = InputForm.of(description["shape"], description["mean"], description["std"])
    with explained(f"cannot load the model in {folder}"):
        if description["family"] != "source":
            family = _family(description["family"])
            loaded: Classifier = family.load(folder, form, description.get("readout", "last"))
            return loaded
        model = source_models.rebuild(description, form, len(description["classes"]), named)
        source_models.load_weights(model, folder)
        return model


def published_classifier(name: str, stored: StoredModel, num_outputs: int, size: int | None) -> Classifier:
    """With its own head, at the image size that is asked for if it can take that."""
    in_timm = "/" not in name or _is_timms(stored.folder)
    spec = Model(name=name, pretrained=True, image_size=size if in_timm else None)
    with explained(f"model: cannot build {name}"):
        model: Classifier = _family("timm" if in_timm else "transformers").build(spec, stored, num_outputs)
    return model


def _is_timms(folder: Path) -> bool:
    return "architecture" in json.loads((folder / "config.json").read_bytes())


def _family(name: str) -> ModuleType:
    """timm and transformers take seconds to import, so only one is."""
    if name == "timm":
        from mixmin.models import timm_models

        return timm_models
    from mixmin.models import transformers_models

    return transformers_models

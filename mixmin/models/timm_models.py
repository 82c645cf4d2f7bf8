"""Classifiers from timm. An export loads with `timm.create_model("local-dir:...", pretrained=True)`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

import timm
from timm.models import save_for_hf

from mixmin.config.schema import Model
from mixmin.errors import InputError, suggest
from mixmin.models.classifier import Classifier, InputForm
from mixmin.models.names import local_folder


def build(spec: Model, num_outputs: int) -> Classifier:
    name = spec.name
    if local_folder(name):
        name = f"local-dir:{name}"
    elif name.startswith("timm/"):
        name = f"hf-hub:{name}"
    elif "/" not in name and not timm.is_model(name):
        raise InputError(f"model.name: there is no model {name!r}; {suggest(name, timm.list_models())}")

    def create(pretrained: bool | None, args: dict[str, Any]) -> Any:
        return timm.create_model(name, pretrained=bool(pretrained), num_classes=num_outputs, **args)

    args = dict(spec.args)
    published = create(False, args).pretrained_cfg
    channels = args.get("in_chans", published["input_size"][0])
    size = spec.image_size or args.get("img_size") or published["input_size"][-1]
    if published.get("fixed_input_size") and size != published["input_size"][-1]:
        args["img_size"] = size
    if spec.pretrained and "norm_layer" in args:
        # Another norm layer keeps the published scales and shifts, and has no use for the statistics.
        original = create(True, {key: value for key, value in args.items() if key != "norm_layer"})
        network = create(False, args)
        network.load_state_dict(original.state_dict(), strict=False)
    else:
        network = create(spec.pretrained, args)
    form = InputForm.of((channels, size, size), published["mean"], published["std"])
    return Classifier(network, form, export, channels_last=True)


def load(folder: Path, form: InputForm) -> Classifier:
    return Classifier(
        timm.create_model(f"local-dir:{folder}", pretrained=True), form, export, channels_last=True
    )


def export(model: Classifier, classes: tuple[str, ...], folder: Path) -> dict[str, Any]:
    form = asdict(model.form)
    resizing = {
        "input_size": form.pop("shape"),
        "crop_pct": 1.0,
        "crop_mode": "squash",
        "interpolation": "bicubic",
    }
    save_for_hf(
        model.network,
        folder,
        model_config={"label_names": list(classes)},
        safe_serialization=True,
        data_config=resizing | form,
    )
    return {"family": "timm"}

"""Image classifiers from transformers, such as DINOv2. An export loads with `from_pretrained`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification, ViTImageProcessor

from mixmin.config.schema import Model
from mixmin.models.classifier import Classifier, InputForm
from mixmin.models.stored import SAFETENSORS, StoredModel
from mixmin.models.transformers_loader import read_config, read_network

_USUAL_SIZE = 224


def build(spec: Model, stored: StoredModel, num_outputs: int) -> Classifier:
    with stored.reading(*[SAFETENSORS] if spec.pretrained else []) as folder:
        settings = read_config(folder, {"num_labels": num_outputs, **stored.settings(spec.args)})
        if spec.pretrained:
            network = read_network(
                AutoModelForImageClassification, folder, settings, ignore_mismatched_sizes=True
            )
        else:
            network = AutoModelForImageClassification.from_config(settings, trust_remote_code=False)
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    published = getattr(processor, "crop_size", None) or processor.size
    size = spec.image_size or published.get("height") or published.get("shortest_edge") or _USUAL_SIZE
    shape = (getattr(settings, "num_channels", 3), size, size)
    return Classifier(network, InputForm.of(shape, processor.image_mean, processor.image_std), export)


def load(folder: Path, form: InputForm) -> Classifier:
    network = read_network(AutoModelForImageClassification, folder, read_config(folder, {}))
    return Classifier(network, form, export)


def export(model: Classifier, classes: tuple[str, ...], folder: Path) -> dict[str, Any]:
    network: Any = model.network
    network.config.id2label = dict(enumerate(classes))
    network.config.label2id = {name: index for index, name in enumerate(classes)}
    network.save_pretrained(folder)
    # ViT's processor squashes the whole picture, as training did. The base model's may crop it.
    ViTImageProcessor(
        size=dict(zip(("height", "width"), model.form.shape[1:], strict=True)),
        resample=Image.Resampling.BICUBIC,
        image_mean=list(model.form.mean),
        image_std=list(model.form.std),
    ).save_pretrained(folder)
    return {"family": "transformers"}

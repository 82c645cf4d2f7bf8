"""Image classifiers from transformers, such as DINOv2. An export loads with `from_pretrained`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from PIL import Image
from torch import nn
from transformers import AutoImageProcessor, AutoModelForImageClassification, ViTImageProcessor

from mixmin.config.sections import Model, Readout
from mixmin.models.classifier import Classifier, InputForm
from mixmin.models.dual_encoders import export_tower, image_tower, load_tower
from mixmin.models.embedding import EmbeddingReadout
from mixmin.models.stages import add_readout, export_readout, read_readout
from mixmin.models.stored import SAFETENSORS, StoredModel
from mixmin.models.transformers_loader import is_in_the_head, read_config, read_network

_USUAL_SIZE = 224


def build(spec: Model, stored: StoredModel, num_outputs: int) -> Classifier:
    num_labels = 0 if spec.readout == "stages" else num_outputs
    network: nn.Module
    with stored.reading(*[SAFETENSORS] if spec.pretrained else []) as folder:
        settings = read_config(folder, {"num_labels": num_labels, **stored.settings(spec.args)})
        if spec.readout == "embedding":
            network = image_tower(stored, folder, num_outputs)
        elif spec.pretrained:
            network = read_network(AutoModelForImageClassification, folder, settings, is_in_the_head)
        else:
            network = AutoModelForImageClassification.from_config(settings, trust_remote_code=False)
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    published = getattr(processor, "crop_size", None) or processor.size
    size = spec.image_size or published.get("height") or published.get("shortest_edge") or _USUAL_SIZE
    shape = (getattr(settings, "num_channels", 3), size, size)
    form = InputForm.of(shape, processor.image_mean, processor.image_std)
    if spec.readout == "stages":
        network = add_readout(network, form, num_outputs, trained=bool(spec.pretrained))
    return Classifier(network, form, export)


def load(folder: Path, form: InputForm, readout: Readout) -> Classifier:
    if readout == "embedding":
        return Classifier(load_tower(folder), form, export)
    network = read_network(AutoModelForImageClassification, folder, read_config(folder, {}))
    return Classifier(read_readout(network, folder, readout), form, export)


def export(model: Classifier, classes: tuple[str, ...], folder: Path) -> dict[str, Any]:
    network: Any
    readout: dict[str, Any] = {"readout": "embedding"}
    if isinstance(model.network, EmbeddingReadout):
        export_tower(model.network, folder)
    else:
        network, readout = export_readout(model.network, folder)
        if not readout:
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
    return {"family": "transformers", **readout}

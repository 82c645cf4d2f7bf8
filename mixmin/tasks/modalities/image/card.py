"""How the model card tells readers to get a model's outputs from a raw file, without mixmin."""

from __future__ import annotations

from pathlib import Path

from mixmin.config.names import DESCRIPTION
from mixmin.data.images.shipped import PREPROCESSING
from mixmin.storage import read_json
from mixmin.tasks.base import ModelCard


def model_card(folder: Path) -> ModelCard:
    description = read_json(folder / DESCRIPTION)
    family, name = description["family"], folder.name
    imports, logits = [], ""
    if "readout" in description:
        # The library reads only the body of such a model, and the code beside it adds the head.
        loading = [f'model = runpy.run_path("{name}/readout.py")["load"]("{name}")']
    elif family == "timm":
        imports = ["import timm"]
        loading = [f'model = timm.create_model("local-dir:{name}", pretrained=True).eval()']
    elif family == "transformers":
        imports, logits = ["from transformers import AutoModelForImageClassification"], ".logits"
        loading = [f'model = AutoModelForImageClassification.from_pretrained("{name}")']
    else:
        arguments = {"num_classes": len(description["classes"])} | description["args"]
        imports = ["from safetensors.torch import load_model"]
        factory = description["factory"]
        loading = [
            f"model = {factory}(...).eval()  # Its code is not shipped."
            if description.get("in_memory")
            else f'model = runpy.run_path("{name}/model.py")[{factory!r}](**{arguments!r}).eval()',
            f'load_model(model, "{name}/model.safetensors")',
        ]
    if not (folder / PREPROCESSING).exists():
        loading.append(f"# This model is older than its {PREPROCESSING}, which `mixmin export` adds.")
    lines = [
        "import runpy",
        *imports,
        "",
        *loading,
        f'transform = runpy.run_path("{name}/{PREPROCESSING}")["transform"]',
        "",
        "def logits(file):  # PNG, JPEG, TIFF, DICOM, NIfTI and more, read as in training",
        f"    return model(transform(file)[None]){logits}[0].detach()",
        "",
    ]
    library = "pytorch" if family == "source" else family
    return {"library_name": library, "pipeline_tag": "image-classification"}, "\n".join(lines)

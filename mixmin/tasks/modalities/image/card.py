"""How the model card tells readers to load a classifier without mixmin."""

from __future__ import annotations

from pathlib import Path

from mixmin.config.names import DESCRIPTION
from mixmin.storage import read_json
from mixmin.tasks.base import ModelCard


def model_card(folder: Path) -> ModelCard:
    description = read_json(folder / DESCRIPTION)
    family, name = description["family"], folder.name
    if family == "timm":
        lines = [
            "import timm",
            "",
            f'model = timm.create_model("local-dir:{name}", pretrained=True).eval()',
            "transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))",
        ]
    elif family == "transformers":
        lines = [
            "from transformers import AutoImageProcessor, AutoModelForImageClassification",
            "",
            f'model = AutoModelForImageClassification.from_pretrained("{name}")',
            f'processor = AutoImageProcessor.from_pretrained("{name}")',
        ]
    else:
        arguments = {"num_classes": len(description["classes"])} | description["args"]
        lines = [
            "import runpy",
            "from safetensors.torch import load_model",
            "",
            f'model = runpy.run_path("{name}/model.py")[{description["factory"]!r}](**{arguments!r}).eval()',
            f'load_model(model, "{name}/model.safetensors")',
            f"# Inputs are [records, {', '.join(map(str, description['shape']))}], scaled from -1 to 1.",
        ]
    if "readout" in description:
        lines = _with_readout(lines, name)
    library = "pytorch" if family == "source" else family
    return {"library_name": library, "pipeline_tag": "image-classification"}, "\n".join(lines)


def _with_readout(lines: list[str], name: str) -> list[str]:
    """The library reads only the body of such a model, and the code beside it adds the head."""
    imports, _, _, preprocessing = lines
    return [
        "import runpy",
        imports.replace(", AutoModelForImageClassification", ""),
        "",
        f'model = runpy.run_path("{name}/readout.py")["load"]("{name}")',
        preprocessing.replace("(model)", "(model.body)"),
    ]

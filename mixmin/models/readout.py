"""A linear head on the last stages of a timm or transformers model.

This file needs only torch, safetensors and the body's library, because it is shipped beside the weights of a
released model: `load(folder)` gives that model.
"""

import json
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

STAGES, WEIGHTS = "readout.json", "readout.safetensors"


class StagesReadout(nn.Module):
    """The head reads the mean output of each stage and the body's own output, each scaled by a constant.

    `body` has no classes, so it gives its pooled features. `stages` has, for some of its modules, the axis of
    their output that holds the channels.
    """

    scale: torch.Tensor

    def __init__(self, body: nn.Module, stages: dict[str, int], num_features: int, num_classes: int) -> None:
        super().__init__()
        self.body, self.stages = body, stages
        self.register_buffer("scale", torch.ones(num_features))
        self.head = nn.Linear(num_features, num_classes)

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        features = torch.cat(pooled_outputs(self.body, self.stages, pixel_values), dim=1)
        logits: torch.Tensor = self.head(features * self.scale)
        return logits

    def save(self, folder: Path) -> None:
        """All but the body, which its own library saves."""
        (folder / STAGES).write_text(json.dumps(self.stages), encoding="utf-8")
        save_file({"scale": self.scale, **self.head.state_dict()}, folder / WEIGHTS)


def pooled_outputs(body: nn.Module, stages: dict[str, int], images: torch.Tensor) -> list[torch.Tensor]:
    """[records, channels] for each stage, and last for the whole body."""
    pooled, thread = [], threading.get_ident()

    def pool(axis: int, _stage: nn.Module, _inputs: object, output: torch.Tensor) -> None:
        if threading.get_ident() == thread:  # A server may run one model in several threads.
            values = output if isinstance(output, torch.Tensor) else output[0]
            pooled.append(values.mean([other for other in range(1, values.ndim) if other != axis]))

    with ExitStack() as hooks:
        for name, axis in stages.items():
            hooks.enter_context(body.get_submodule(name).register_forward_hook(partial(pool, axis)))
        output = body(images)
    return [*pooled, getattr(output, "logits", output).flatten(1)]


def load_readout(body: nn.Module, folder: Path) -> StagesReadout:
    weights = load_file(folder / WEIGHTS)
    num_classes, num_features = weights["weight"].shape
    model = StagesReadout(body, json.loads((folder / STAGES).read_bytes()), num_features, num_classes)
    model.scale.copy_(weights.pop("scale"))
    model.head.load_state_dict(weights)
    return model.eval()


def load(folder: str | Path) -> StagesReadout:
    """The released model. It takes what the body's own transform or processor gives, and returns logits."""
    if "architecture" in json.loads(Path(folder, "config.json").read_bytes()):
        import timm

        return load_readout(timm.create_model(f"local-dir:{folder}", pretrained=True), Path(folder))
    from transformers import AutoModelForImageClassification

    return load_readout(AutoModelForImageClassification.from_pretrained(folder), Path(folder))

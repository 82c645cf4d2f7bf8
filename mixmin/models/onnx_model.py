"""An image model as one ONNX graph, from what `preprocess` gives to what `mixmin predict` prints."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mixmin.errors import explained
from mixmin.models.classifier import Classifier

INPUT, OUTPUT = "pixel_values", "predictions"


class _Predictions(nn.Module):
    def __init__(self, network: nn.Module, description: Mapping[str, Any]) -> None:
        super().__init__()
        self.network, self._task, self._label = network, description["task"], description.get("label")

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.network(inputs)
        logits: Tensor = getattr(outputs, "logits", outputs)
        if label := self._label:
            return torch.clamp(label["centre"] + label["scale"] * logits, label["low"], label["high"])
        return logits.softmax(dim=1) if self._task == "multiclass" else logits.sigmoid()


def save_onnx(model: Classifier, description: Mapping[str, Any], path: Path) -> None:
    """It takes any number of images at once."""
    with explained("--onnx: torch cannot export this model"), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _Predictions(model.network, description).eval(),
            (torch.zeros(2, *model.form.shape),),
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    # The exporter notes each node's stack trace, with the paths of this machine.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.save(path)

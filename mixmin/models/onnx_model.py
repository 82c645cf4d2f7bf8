"""An image model as one ONNX graph, from what `preprocess` gives to what `mixmin predict` prints."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mixmin.config.names import ONNX_INPUT, ONNX_OUTPUT
from mixmin.errors import explained
from mixmin.models.classifier import Classifier
from mixmin.models.table_release import activate


class _Predictions(nn.Module):
    def __init__(self, network: nn.Module, description: Mapping[str, Any]) -> None:
        super().__init__()
        self.network, self._task, self._label = network, description["task"], description.get("label")
        if self._task == "survival":
            self.register_buffer(
                "hazards", -torch.tensor(activate(np.zeros((1, 1)), description)).neg().log1p().float()
            )

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.network(inputs)
        logits: Tensor = getattr(outputs, "logits", outputs)
        if label := self._label:
            return torch.clamp(label["centre"] + label["scale"] * logits, label["low"], label["high"])
        if self._task == "survival":
            return 1 - (-logits.exp() * self.get_buffer("hazards")).exp()
        return logits.softmax(dim=1) if self._task == "multiclass" else logits.sigmoid()


def save_onnx(model: Classifier, description: Mapping[str, Any], path: Path) -> None:
    """It takes any number of images at once."""
    with explained("--onnx: torch cannot export this model"), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _Predictions(model.network, description).eval(),
            (torch.zeros(2, *model.form.shape),),
            input_names=[ONNX_INPUT],
            output_names=[ONNX_OUTPUT],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    # The exporter notes each node's stack trace, with the paths of this machine.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.save(path)

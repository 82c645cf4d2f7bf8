"""A module of the user's own, on arrays as they are."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from mixmin.config.in_memory import InMemory
from mixmin.config.names import DESCRIPTION, identity, import_factory, names_code
from mixmin.errors import InputError, explained
from mixmin.models.own_code import SOURCE, WEIGHTS
from mixmin.models.predictor import Predictor
from mixmin.models.shipped_code import model_code
from mixmin.models.table_predict import network_name
from mixmin.storage import digest, read_json

LINEAR = "linear"


class ArrayModel(Predictor):
    """`name` is `linear`, which reads the flattened array, or `module:factory`."""

    def __init__(self, name: str, args: Mapping[str, Any], shape: Sequence[int], num_outputs: int) -> None:
        super().__init__()
        if name != LINEAR and not names_code(name):
            raise InputError(f"model.name: for arrays it is linear, a module or module:factory, not {name!r}")
        self.name, self.args, self.shape = name, dict(args), tuple(shape)
        with explained(f"model: {name} cannot take arrays of the shape {self.shape}"):
            if name == LINEAR:
                self.network: nn.Module = nn.Sequential(
                    nn.Flatten(), nn.Linear(math.prod(shape), num_outputs)
                )
                self.network.load_state_dict({key: 0 * own for key, own in self.network.state_dict().items()})
            else:
                factory = import_factory(name, "model.name")
                self.network = factory(num_classes=num_outputs, **args)
            self.find_head()
        if self.num_outputs != num_outputs:
            raise InputError(f"model: it gives {self.num_outputs} outputs, and the task has {num_outputs}")
        self.origin, self.has_cheap_body = digest(identity(name), self.args), name == LINEAR
        if name != LINEAR and not isinstance(name, InMemory):
            self.code = cache(lambda: model_code(factory, name.rpartition(":")[2]))

    @classmethod
    def load(cls, folder: Path, named: str | None) -> ArrayModel:
        """`named` is the config's `model.name`. The code in an export is never run."""
        described = read_json(folder / DESCRIPTION)
        with explained(f"cannot load the model in {folder}"):
            model = cls(
                network_name(described, named),
                described["args"],
                described["shape"],
                len(described["classes"]),
            )
            load_model(model.network, folder / WEIGHTS)
        return model

    def export(self, folder: Path) -> dict[str, Any]:
        save_model(self.network, str(folder / WEIGHTS))
        if code := self.code():
            (folder / SOURCE).write_text(code, encoding="utf-8")
        return {
            "modality": "array",
            "factory": self.name.rpartition(":")[2],
            "built_in": self.name == LINEAR,
            "in_memory": isinstance(self.name, InMemory),
            "args": self.args,
            "shape": self.shape,
        }

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.network(inputs)
        return outputs.float()

    def made_up_inputs(self, count: int) -> Tensor:
        return torch.randn(count, *self.shape, generator=torch.Generator().manual_seed(0))

"""A source's proxy: additive curves without trees."""

from __future__ import annotations

import numpy as np
import torch

from mixmin.models.table_models import TableModel
from mixmin.models.table_network import Start
from mixmin.privacy.clipping import Batch
from mixmin.tasks.modalities.table.public_fit import Rows, fit_additive
from proxies.base import Block, Inputs, Labels, State

_MOST_ROWS = 20_000
_FITTED = ("slopes", "effects", "bias")


class AdditiveProxy:
    """`model` gives the encoding, and must be on the CPU."""

    def __init__(self, model: TableModel, num_labels: int, penalty: float = 5.0) -> None:
        self._encoding, self._penalty = model.table.encoding, penalty
        self._start = Start(model.columns, num_labels)

    def fit(self, inputs: Inputs, labels: Labels) -> None:
        rows = np.sort(np.random.default_rng(0).permutation(len(inputs))[:_MOST_ROWS])
        batch = {"inputs": torch.from_numpy(inputs[rows]), "labels": torch.from_numpy(labels[rows]).float()}
        fit_additive(self._start, Rows(batch, torch.ones(len(rows)), _loss, self._encoding), self._penalty)

    def scores(self, batch: Block) -> Block:
        cells = torch.from_numpy(batch)
        return np.asarray(self._start(cells, self._encoding(cells, with_categories=False)))

    def state_dict(self) -> State:
        return {name: self._start.get_buffer(name).numpy() for name in _FITTED}

    def load_state_dict(self, state: State) -> None:
        for name in _FITTED:
            self._start.get_buffer(name).copy_(torch.tensor(state[name]))


def _loss(model: torch.nn.Module, batch: Batch) -> torch.Tensor:
    logits, labels = model(batch["inputs"]), batch["labels"]
    return torch.sum((torch.nn.functional.softplus(logits) - labels * logits) * (labels >= 0), dim=1)

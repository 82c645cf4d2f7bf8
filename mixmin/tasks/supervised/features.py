"""A frozen body's features, cached on disk."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from mixmin.models.predictor import Predictor
from mixmin.privacy.clipping import each_record
from mixmin.privacy.clipping.batches import padded
from mixmin.privacy.clipping.transfer import send
from mixmin.storage import digest
from mixmin.tasks.base import Context
from mixmin.tasks.supervised.sources import Labelled
from mixmin.training.arrays import cached_array
from proxies.base import Block, Inputs, Subset

_WIDTH_STEP, _TEXTS_AT_ONCE = 8, 8


class Encoder:
    """The model up to its head. It must not change while this is in use."""

    def __init__(self, model: Predictor, context: Context) -> None:
        self._model, self._ranks = model, context.ranks
        self._batch_size = context.config.compute.physical_batch_size

    @cached_property
    def digest(self) -> str:
        body = {
            name: digest(value.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
            for name, value in self._model.state_dict().items()
            if name not in self._model.head_parameters
        }
        layers = [
            repr(layer)
            for layer in self._model.modules()
            if not list(layer.children()) and layer is not self._model.head
        ]
        return digest(body, layers, self._model.preprocessing, self._model.origin)

    def __call__(self, inputs: Block) -> NDArray[np.float32]:
        """A record's padding follows from its own length, so that no other record can change its result."""
        rows, lengths = torch.from_numpy(inputs), self._model.lengths
        # A GPU's kernel, and so its rounding, depends on how many records have the same width.
        if lengths is None or self._ranks.device.type != "cpu":
            return self._of_one_width(rows).numpy()
        widths = -(-lengths(rows) // _WIDTH_STEP) * _WIDTH_STEP
        parts = [self._of_one_width(rows[widths == width, :width]) for width in widths.unique().tolist()]
        return torch.cat(parts)[widths.argsort(stable=True).argsort()].numpy()

    def _of_one_width(self, rows: torch.Tensor) -> torch.Tensor:
        size, features = self._ranks.padding(self._batch_size), []
        for batch in rows.split(self._batch_size):
            full = {"inputs": send(padded({"inputs": batch}, size)["inputs"], self._ranks.device)}
            found = each_record(self._model, lambda one: self._model.features(one["inputs"]), full)
            features.append(found[: len(batch)])
        return torch.cat(features).cpu()

    def cached(self, records: Labelled, cache: Path, *, whole_store: bool = False) -> Inputs:
        """The records' features.

        With `whole_store`, one pass serves any later selection from the same files.
        """
        rows = np.arange(len(records.store)) if whole_store or not len(records) else records.rows
        folder = cache / "features" / digest(self.digest, records.store.folder.name, rows.tobytes())
        size = self._batch_size * (
            _TEXTS_AT_ONCE if self._model.lengths else 1
        )  # So that each width has many.
        blocks = self._ranks.map(lambda part: self(records.store[rows[part]]), len(rows), size, "Encoding")
        features = cached_array(folder, blocks, self._ranks)
        return features if rows is records.rows else Subset(features, records.rows)

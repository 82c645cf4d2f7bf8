"""Columns beside an image, a text or an array.

One head reads the frozen body's features and the columns' together. It is stored in two parts, the body's own
head and an additive model of the columns, whose outputs add up. The public stages know only the first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mixmin.config.data import Private
from mixmin.config.in_memory import InMemory
from mixmin.config.names import COLUMNS_BESIDE
from mixmin.config.sections import Model, Proxies
from mixmin.data.disk_array import DiskArray, MemoryArray
from mixmin.data.records import BESIDE
from mixmin.data.sources import Weights
from mixmin.errors import InputError
from mixmin.evaluation.measure import Entries
from mixmin.mixture.evidence import Evidence
from mixmin.mixture.positives import Reference
from mixmin.mixture.scores import LazyScores
from mixmin.models.predictor import Predictor, linear
from mixmin.models.stored import StoredModel
from mixmin.models.table_models import TableModel
from mixmin.privacy.budget import Budget
from mixmin.privacy.clipping import Batch
from mixmin.privacy.dp_sgd import Rows, UnitExamples
from mixmin.tasks.base import Array, BaseTask, Context, ModelCard
from mixmin.tasks.modalities.table.task import TableTask
from mixmin.tasks.supervised.sources import Labelled
from mixmin.tasks.supervised.task import SupervisedTask
from mixmin.training.head import Affine
from mixmin.training.jobs import Finetuning, Pretraining

# The columns' norm over that of the body's features. Made-up features show their size, but not how they vary.
_OF_THE_SPREAD, _OF_THE_SIZE = 0.5, 0.3
_USE = """
# The columns have outputs of their own, which are added to those above:
# runpy.run_path("{0}/table.py")["load"]("{0}").logits(rows)"""


class Pair(nn.Module):
    def __init__(self, main: Predictor, table: TableModel) -> None:
        super().__init__()
        self.main, self.table = main, table


class WithColumns(BaseTask[Pair, DiskArray]):
    def __init__(self, context: Context, make_task: Callable[[Context], Any]) -> None:
        super().__init__(context)
        config, private = self.config, self.config.private
        alone = {"private": private.model_copy(update={"columns": {}})}
        table = {
            "modality": "table",
            "model": Model(name="additive"),
            "proxies": Proxies(),
            "public": {},
            "public_models": {},
        }
        self._main: SupervisedTask[Any] = make_task(replace(context, config=config.model_copy(update=alone)))
        self._table: TableTask = make_task(replace(context, config=config.model_copy(update=table)))
        self._table.objective = self._main.objective
        self.likelihood, self.measure, self.public = (
            self._main.likelihood,
            self._main.measure,
            self._main.public,
        )

    def read(self, spec: Private, keep: Sequence[str] = ()) -> Labelled:
        names = list(self.config.private.columns)
        records: Labelled = self._main.read(spec, [*dict.fromkeys([*keep, *names])])

        def marked(own: Labelled) -> Labelled:
            return replace(
                own, attributes=own.attributes | {BESIDE + name: own.attributes[name] for name in names}
            )

        unjoined = records.unjoined and (marked(records.unjoined[0]), records.unjoined[1])
        self._cells(records := replace(marked(records), unjoined=unjoined), spec.path)
        return records

    def initial_model(self) -> Pair:
        return Pair(self._main.initial_model(), self._table.initial_model())

    def save(self, model: Pair, folder: Path) -> None:
        self._main.save(model.main, folder)
        self._table.save(model.table, folder / COLUMNS_BESIDE)

    def load(self, folder: Path) -> Pair:
        return Pair(self._main.load(folder), self._table.load(folder / COLUMNS_BESIDE))

    def model_card(self, folder: Path) -> ModelCard:
        header, code = self._main.model_card(folder)
        return header, code + _USE.format(f"{folder.name}/{COLUMNS_BESIDE}")

    def learn_encoding(self, model: Pair, records: Labelled, budget: Budget) -> None:
        self._table.learn_encoding(model.table, self._cells(records), budget)

    def finetuning(self, model: Pair, weights: Weights) -> Finetuning:
        job: Finetuning = self._main.finetuning(model.main, weights)
        if (head := job.linear_head) is None or not job.is_head_alone:
            raise InputError("private.columns: they need a model that ends in a linear head")
        sample, own, other = head.sample(), Affine.of(head.layer), model.table.head.get_parameter("weight")
        features = sample["inputs"]
        with torch.no_grad():
            made_up = model.table.features(model.table.made_up_inputs(len(features)).to(other.device)).cpu()
        size = (
            _OF_THE_SIZE * features.norm()
            if head.is_made_up
            else _OF_THE_SPREAD * (features - features.mean(dim=0)).norm()
        )
        scale = float(size / made_up.norm().clamp(min=1e-6)) or 1.0
        layer = linear(torch.cat([own.weight, other.detach().cpu() / scale], dim=1), own.bias)
        layer.bias = layer.bias if head.has_bias else None  # type: ignore[assignment]

        def examples(records: Labelled) -> UnitExamples:
            first, beside = (
                job.examples(records),
                self._table.embed(model.table, self._cells(records)) if len(records) else made_up[:0].numpy(),
            )

            def load(rows: Rows, draws: Array) -> Batch:
                batch = first.load(rows, draws)
                return batch | {
                    "inputs": torch.cat([batch["inputs"], scale * torch.from_numpy(beside[rows])], dim=1)
                }

            return replace(first, load=load)

        @torch.no_grad()
        def finish() -> None:
            head.layer.load_state_dict(layer.state_dict() | {"weight": layer.weight[:, : features.shape[1]]})
            other.copy_(scale * layer.weight[:, features.shape[1] :])

        joined = sample | {"inputs": torch.cat([features, scale * made_up], dim=1)}
        return replace(
            job,
            linear_head=replace(head, layer=layer, sample=lambda: joined),
            examples=examples,
            finish=finish,
        )

    def apply(self, model: Pair, records: Labelled) -> Array:
        outputs: Tensor = self._main.outputs(model.main, records) + self._table.outputs(
            model.table, self._cells(records)
        )
        predictions: Array = self._main.objective.activate(outputs, self._main.description(model.main))
        return predictions

    def losses(self, model: Pair, records: Labelled) -> Array:
        return np.asarray(self._main.objective.validation_losses(self.apply(model, records), records.labels))

    def curves(self, before: Pair, after: Pair) -> list[Entries]:
        return list(self._table.curves(before.table, after.table))

    @property
    def num_open_columns(self) -> int:
        return int(self._table.num_open_columns)

    def _cells(self, records: Labelled, origin: str = "the private data") -> Labelled:
        """The same records, as rows of a table."""
        private = self.config.private
        if not len(records):
            return replace(records, store=MemoryArray(np.empty((0, len(private.columns)), np.float32)))
        frame = pd.DataFrame(
            {name: records.attributes[BESIDE + name] for name in private.columns}, dtype=object
        )
        spec = Private(name=private.name, path=InMemory.of(frame, origin), unit=None, decimal=private.decimal)
        rows: Labelled = self._table.modality.read_rows(spec, self.context.private_cache)
        return replace(records, store=rows.store, rows=rows.rows, attributes=rows.attributes)

    # The rest is the main input's alone.

    def default_of(self, key: str) -> dict[str, object]:
        return self._main.default_of(key)

    def try_proxies(self) -> None:
        self._main.try_proxies()

    @cached_property
    def reference(self) -> Reference | None:
        return self._main.reference

    def score(self, records: Labelled) -> LazyScores:
        return self._main.score(records)

    @property
    def stored(self) -> StoredModel | None:
        return self._main.stored

    @cached_property
    def stored_sources(self) -> dict[str, StoredModel]:
        return self._main.stored_sources

    def pretraining(self, model: Pair, weights: Weights) -> Pretraining | None:
        return self._main.pretraining(model.main, weights)

    def join_sources(self, model: Pair, weights: Weights) -> None:
        self._main.join_sources(model.main, weights)

    def evidence(self, weights: Weights) -> Evidence:
        return self._main.evidence(weights)

    def apply_to_public(self, model: Pair, weights: Weights) -> Array:
        return self._main.apply_to_public(model.main, weights)

    def embed(self, model: Pair, records: Labelled) -> NDArray[np.float32]:
        return self._main.embed(model.main, records)

    def estimate_seconds(self, num_records: dict[str, float]) -> dict[str, float]:
        return self._main.estimate_seconds(num_records)

"""How a table's rows are read, and how their models are built, fitted on public rows and exported."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from mixmin.config.data import Data, Private, Public
from mixmin.config.names import DESCRIPTION
from mixmin.config.schema import Config
from mixmin.data.labels import LabelReader
from mixmin.data.overlap import Overlap, row_overlaps
from mixmin.data.tables.inputs import Code, read_table
from mixmin.evaluation.measure import Entries
from mixmin.models.table_models import TableModel
from mixmin.privacy.clipping import Loss
from mixmin.privacy.keys import SecretKey, tag_units
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.ranges import distributions, noisy_histogram
from mixmin.storage import digest, read_json
from mixmin.tasks.base import ModelCard
from mixmin.tasks.modalities.table.columns import Known, survey
from mixmin.tasks.modalities.table.curves import column_curves
from mixmin.tasks.modalities.table.knots import place
from mixmin.tasks.modalities.table.proxy import AdditiveProxy
from mixmin.tasks.modalities.table.start import Rows, best_pooled, fit_start
from mixmin.tasks.supervised.interfaces import Description, Modality
from mixmin.tasks.supervised.mixture import MixtureTargets, by_pool
from mixmin.tasks.supervised.sources import Labelled

_MOST_PUBLIC_ROWS, _HELD_OUT_SHARE = 100_000, 0.15
# Of the mixture's weights, from all of its sites alike to the mixture itself.
_POWERS = (0.0, 0.5, 1.0)
_USE = """\
import csv
import runpy

model = runpy.run_path("{name}/table.py")["load"]("{name}"{network})
# With `rows = csv.DictReader(open("new.csv"))`, `model.predict(rows)` gives each row's predictions.
# `model.logits(rows)` gives the outputs before that."""


class TableModality(Modality[TableModel]):
    proxy_kinds = ("additive",)
    has_cheap_body = True
    sites_differ = True

    def start(self, outputs: tuple[str, ...]) -> TableModel:
        settings, placed = self.config.model, self._pooled
        args = {key: value for key, value in settings.args.items() if key != "trees"}
        model = TableModel(placed.columns, len(outputs), settings.name, args, placed.decimal)
        model.table.encoding.load_state_dict(placed.table.encoding.state_dict())
        return model

    def read(
        self, spec: Private | Public, model: TableModel, cache: Path, labels: LabelReader, keep: Sequence[str]
    ) -> Labelled:
        codes = model.codes(spec.decimal)
        for known in self._known:
            name = known.column["name"]
            if not len(known.values) and not self.config.private.columns[name]:
                codes[name] = partial(_asking_for_categories, codes[name], name)
        return read_table(spec, codes, cache, labels=labels, keep=keep)

    @classmethod
    def read_new(
        cls, spec: Data, model: TableModel, cache: Path, config: Config | None
    ) -> tuple[Labelled, list[str]]:
        spec = spec.model_copy(update={"decimal": model.decimal})
        records = read_table(spec, model.codes(spec.decimal), cache, labels=None)
        names = [f"{spec.path}, row {row + 1}" for row in range(len(records))]
        return records, names

    def export(self, model: TableModel, outputs: tuple[str, ...], folder: Path) -> Description:
        return model.export(folder)

    @classmethod
    def load(cls, folder: Path, config: Config | None) -> TableModel:
        return TableModel.load(folder, config.model.name if config else None)

    def model_card(self, folder: Path) -> ModelCard:
        kind = "regression" if self.config.task == "regression" else "classification"
        described = read_json(folder / DESCRIPTION)
        network = f", {described['factory']}(...)" if described.get("in_memory") else ""
        use = _USE.format(name=folder.name, network=network)
        return {"library_name": "pytorch", "pipeline_tag": f"tabular-{kind}"}, use

    def proxy(self, kind: str, shape: tuple[int, ...], num_labels: int) -> AdditiveProxy:
        return AdditiveProxy(self._pooled, num_labels, **self.config.proxies.args)

    @property
    def from_public(self) -> Description:
        return {"columns": [known.column for known in self._known]}

    @cached_property
    def encoding(self) -> str:
        state = self._pooled.table.encoding.state_dict().values()
        return digest(self._pooled.columns, *(values.numpy().tobytes() for values in state))

    def fit(self, model: TableModel, mixture: MixtureTargets, loss: Loss) -> bool:
        device, table = model.table.start.bias.device, model.cpu().table
        rows, held_out, weightings = self._sample(model, mixture, loss)
        for at, known in enumerate(self._known):
            if len(known.values):
                values = rows.cells[:, at].numpy()
                declared = self.config.private.columns[known.column["name"]]
                if declared and declared.range:
                    values = np.where(np.isfinite(values), values.clip(*declared.range), values)
                place(model, at, values, rows.weights.double().numpy())
        trees = bool(self.config.model.args.get("trees", True))
        rows = best_pooled(table.start, rows, held_out, weightings)
        fit_start(table.start, rows, held_out, trees=trees, seed=self.config.seed)
        if model.name == "additive":
            table.network.get_parameter("weight").data[:, -model.num_outputs :] = torch.eye(model.num_outputs)
        model.to(device)
        return model.name == "additive"

    @property
    def lacks_ranges(self) -> bool:
        return any(not len(known.values) for known in self._known)

    def buy_ranges(
        self, model: TableModel, records: Labelled, mechanism: GaussianMechanism, key: SecretKey
    ) -> None:
        columns = [at for at, known in enumerate(self._known) if not len(known.values)]
        histogram = noisy_histogram(
            records.store[records.rows][:, columns], records.units()[1], mechanism, key
        )
        for at, (values, weights) in zip(columns, distributions(histogram, mechanism), strict=True):
            place(model, at, values, weights)

    def curves(self, before: TableModel, after: TableModel) -> list[Entries]:
        return column_curves(before, after)

    def overlaps(self, private: Labelled, public: Mapping[str, Labelled]) -> list[Overlap]:
        return row_overlaps(private, public)

    @cached_property
    def _known(self) -> list[Known]:
        return survey(self.config, self.context.public_cache)

    @cached_property
    def _pooled(self) -> TableModel:
        """A model whose encoding suits all public rows together."""
        model = TableModel(
            [known.column for known in self._known], 1, "additive", {}, self.config.private.decimal
        )
        for at, known in enumerate(self._known):
            place(model, at, known.values, known.weights)
        return model

    def _sample(
        self, model: TableModel, mixture: MixtureTargets, loss: Loss
    ) -> tuple[Rows, torch.Tensor, list[torch.Tensor]]:
        """The mixture's rows, which of them are held out, and their weights under each of `_POWERS`.

        No row comes twice. A small pool's rows weigh more, and the weights sum to the effective size.
        """
        pools, shares = mixture.public.pools, mixture.shares
        generator = np.random.default_rng(self.config.seed)
        drawn = np.maximum(shares, (shares > 0) / np.count_nonzero(shares))
        sizes = np.minimum(np.ceil(_MOST_PUBLIC_ROWS * drawn).astype(np.int64), list(map(len, pools)))
        owners = np.repeat(np.arange(len(pools)), sizes)
        indices = np.concatenate(
            [generator.permutation(len(pool))[:n] for pool, n in zip(pools, sizes, strict=True)]
        )
        powers = _POWERS if np.ptp(shares[owners]) else _POWERS[-1:]
        raw = (torch.from_numpy(shares[owners] ** power / sizes[owners]) for power in powers)
        weightings = [(weights * weights.sum() / weights.square().sum()).float() for weights in raw]
        cells = by_pool(owners, indices, lambda pool, rows: pools[pool].store[pools[pool].rows[rows]])
        ids = by_pool(owners, indices, lambda pool, rows: pools[pool].split_ids[rows])
        batch = {"inputs": torch.from_numpy(cells), **mixture(owners, indices)}
        held_out = torch.from_numpy(tag_units(ids)[:, 0] < 256 * _HELD_OUT_SHARE)
        return Rows(batch, weightings[-1], loss, model.table.encoding), held_out, weightings


def _asking_for_categories(code: Code, name: str, cell: object) -> float:
    try:
        return code(cell)
    except ValueError as error:
        raise ValueError(
            f"{error}. No public set tells what this column is; if it holds categories, list them as "
            f"private.columns.{name}.categories"
        ) from None

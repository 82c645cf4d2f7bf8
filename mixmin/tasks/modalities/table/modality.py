"""How a table's rows are read, and how their models are built and exported."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

from mixmin.config.data import Data, Private, Public
from mixmin.config.names import DESCRIPTION
from mixmin.config.schema import Config
from mixmin.data.labels import LabelReader
from mixmin.data.overlap import Overlap, row_overlaps
from mixmin.data.tables.inputs import Code, read_table
from mixmin.errors import under
from mixmin.models.table_models import TableModel
from mixmin.storage import digest, read_json
from mixmin.tasks.base import ModelCard
from mixmin.tasks.modalities.table.columns import Known, columns_of, survey
from mixmin.tasks.modalities.table.knots import place
from mixmin.tasks.modalities.table.proxy import AdditiveProxy
from mixmin.tasks.supervised.interfaces import Description, Modality
from mixmin.tasks.supervised.source_models import load_release, require_outputs
from mixmin.tasks.supervised.sources import Labelled

_USE = """\
import csv
import runpy

model = runpy.run_path("{name}/table.py")["load"]("{name}"{network})
# With `rows = csv.DictReader(open("new.csv"))`, `model.predict(rows)` gives each row's predictions.
# `model.logits(rows)` gives the outputs before that."""


class TableModality(Modality[TableModel]):
    proxy_kinds = ("additive",)

    def initial_model(self, outputs: tuple[str, ...]) -> TableModel:
        settings, placed = self.config.model, self._pooled
        args = {key: value for key, value in settings.args.items() if key != "trees"}
        model = TableModel(placed.columns, len(outputs), settings.name, args, placed.decimal)
        model.table.encoding.load_state_dict(placed.table.encoding.state_dict())
        return model

    def read(
        self, spec: Private | Public, model: TableModel, cache: Path, labels: LabelReader, keep: Sequence[str]
    ) -> Labelled:
        codes = model.codes(spec.decimal)
        for known in self.known:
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

    @classmethod
    def export(cls, model: TableModel, described: Description, folder: Path) -> Description:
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

    @cached_property
    def encoding(self) -> str:
        state = self._pooled.table.encoding.state_dict().values()
        return digest(self._pooled.columns, *(values.numpy().tobytes() for values in state))

    def overlaps(self, private: Labelled, public: Mapping[str, Labelled]) -> list[Overlap]:
        return row_overlaps(private, public)

    @cached_property
    def known(self) -> list[Known]:
        models = []
        for name, spec in self.config.public_models.items():
            with under(f"public.{name}.model"):
                require_outputs(stored := self.locate(spec.model), "table")
                models.append(load_release(TableModality, stored))
        return survey(self.config, self.context.public_cache, models)

    @classmethod
    def host_of(cls, models: Sequence[TableModel]) -> TableModel:
        return _encoding_of(columns_of(models), models[0].num_outputs, models[0].decimal)

    @cached_property
    def _pooled(self) -> TableModel:
        """A model whose encoding suits all public rows together."""
        return _encoding_of(self.known, 1, self.config.private.decimal)


def _encoding_of(columns: Sequence[Known], num_outputs: int, decimal: str) -> TableModel:
    model = TableModel([known.column for known in columns], num_outputs, "additive", {}, decimal)
    for at, known in enumerate(columns):
        place(model, at, known.values, known.weights)
    return model


def _asking_for_categories(code: Code, name: str, cell: object) -> float:
    try:
        return code(cell)
    except ValueError as error:
        raise ValueError(
            f"{error}. No public set tells what this column is; if it holds categories, list them as "
            f"private.columns.{name}.categories"
        ) from None

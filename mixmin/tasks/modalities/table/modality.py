"""How a table's rows are read, and how their models are built and exported."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from mixmin.config.data import Data, Private, Public
from mixmin.config.names import DESCRIPTION
from mixmin.config.schema import Config
from mixmin.data.labels import LabelReader
from mixmin.data.overlap import Overlap, row_overlaps
from mixmin.data.tables.inputs import read_table
from mixmin.data.tables.readers import warn_once
from mixmin.errors import InputError, under
from mixmin.models.table_models import TableModel
from mixmin.models.table_release import misfits
from mixmin.storage import digest, read_json
from mixmin.tasks.base import ModelCard
from mixmin.tasks.modalities.table.columns import Known, columns_of, survey
from mixmin.tasks.modalities.table.knots import place
from mixmin.tasks.modalities.table.open_columns import as_read
from mixmin.tasks.modalities.table.proxy import AdditiveProxy
from mixmin.tasks.supervised.interfaces import Description, Modality
from mixmin.tasks.supervised.source_models import load_release, require_outputs
from mixmin.tasks.supervised.sources import Labelled

_USE = """\
import csv
import runpy

model = runpy.run_path("{name}/table.py")["load"]("{name}"{network})
# With a DataFrame, or `rows = csv.DictReader(open("new.csv"))`, `model.predict(rows)` gives each row's
# predictions, and `model.logits(rows)` the outputs before that."""


class TableModality(Modality[TableModel]):
    proxy_kinds = ("additive",)

    def initial_model(self, outputs: tuple[str, ...]) -> TableModel:
        settings, placed = self.config.model, self._pooled
        args = {key: value for key, value in settings.args.items() if key != "trees"}
        model = TableModel(placed.columns, len(outputs), settings.name, args, placed.decimal)
        model.table.encoding.load_state_dict(placed.table.encoding.state_dict())
        series = self.config.private.series
        model.series = series.model_dump(exclude={"constant"}) if series else None
        return model

    def read(
        self, spec: Private | Public, model: TableModel, cache: Path, labels: LabelReader, keep: Sequence[str]
    ) -> Labelled:
        return self.read_rows(spec, cache, labels, keep)

    def read_rows(
        self, spec: Data, cache: Path, labels: LabelReader | None = None, keep: Sequence[str] = ()
    ) -> Labelled:
        columns = [as_read(known, may_change=self.may_change) for known in self.known]
        as_text = {
            known.column["name"]: known.kind == "category"
            for known, column in zip(self.known, columns, strict=True)
            if known.is_open and column.get("found")
        }
        records = read_table(spec, columns, cache, labels=labels, keep=keep, as_text=as_text)
        if isinstance(spec, Private):
            encoding = self._pooled.table.encoding
            for misfit in misfits(
                self._pooled.columns,
                encoding.lows.numpy(),
                encoding.highs.numpy(),
                records.store[records.rows],
            ):
                if misfit.is_whole_column:
                    warn_once(f"{spec.path}, {misfit.text}")
        return records

    @property
    def may_change(self) -> bool:
        """Whether the model can take other columns after pretraining. Otherwise an open one holds numbers."""
        name = self.config.model.name
        return name == "additive" or (name == "mlp" and not self.config.has_sources)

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
        return {"pipeline_tag": f"tabular-{kind}"}, use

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
        known = survey(self.config, self.context.public_cache, models)
        if not self.may_change and (
            unlisted := [own.column["name"] for own in known if own.is_open and own.kind == "category"]
        ):
            raise InputError(
                f"private.columns: no public set has the categories of {', '.join(unlisted)}, and this model "
                "cannot take them later; list them as `categories`"
            )
        return known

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

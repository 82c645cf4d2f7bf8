"""Building, exporting and loading a model of a table."""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from mixmin.config.in_memory import InMemory
from mixmin.config.names import DESCRIPTION, identity, import_factory, names_code
from mixmin.data.tables import values
from mixmin.errors import InputError, explained
from mixmin.models import table_release
from mixmin.models.own_code import SOURCE, WEIGHTS
from mixmin.models.predictor import Part, Predictor
from mixmin.models.shipped_code import model_code
from mixmin.models.table_joining import join_additive, require_same_kinds, respelt
from mixmin.models.table_network import BUILT_IN, Recoding, TableNetwork
from mixmin.models.table_predict import network_name, require_plausible
from mixmin.models.table_release import Column
from mixmin.storage import digest, read_json

_MISSING_AMONG_MADE_UP = 0.05


class TableModel(Predictor):
    """`name` is a built-in network's, or `module:factory`."""

    has_cheap_body = True
    series: dict[str, Any] | None = None
    """How its rows over time are read."""
    sites_differ = True  # They measure different things, so a public flag may never vary.

    def __init__(
        self,
        columns: Sequence[Column],
        num_outputs: int,
        name: str,
        args: dict[str, Any],
        decimal: str,
        members: Sequence[Any] = (),
    ) -> None:
        super().__init__()
        if name not in BUILT_IN and not names_code(name):
            raise InputError(f"model.name: for a table it is additive, mlp or module:factory, not {name!r}")
        factory = BUILT_IN.get(name) or import_factory(name, "model.name")
        self.columns, self.name, self.args, self.decimal = columns, name, args, decimal
        with explained(f"model: cannot build {name}"):
            self.table = TableNetwork(columns, num_outputs, factory, members, **args)
            self.find_head()
        if self.num_outputs != num_outputs:
            raise InputError(f"model: it gives {self.num_outputs} outputs, and the task has {num_outputs}")
        self.origin = digest(identity(name), args)
        if name not in BUILT_IN and not isinstance(name, InMemory):
            self.code = cache(lambda: model_code(factory, name.rpartition(":")[2]))

    @classmethod
    def load(cls, folder: Path, named: str | None) -> TableModel:
        """`named` is the config's `model.name`. The code in an export is never run."""
        described = read_json(folder / DESCRIPTION)
        name = network_name(described, named)
        with explained(f"cannot load the model in {folder}"):
            require_plausible(described)
            columns, size = described["columns"], len(described["classes"])
            model = cls(
                columns, size, name, described["args"], described["decimal"], described.get("members", ())
            )
            load_model(model.table, folder / WEIGHTS)
        model.series = described.get("series")
        return model

    def export(self, folder: Path) -> dict[str, Any]:
        save_model(self.table, str(folder / WEIGHTS))
        shutil.copyfile(table_release.__file__, folder / "table.py")
        shutil.copyfile(values.__file__, folder / "values.py")
        members = [member.described for member in self.table.members]
        if code := self.code():
            (folder / SOURCE).write_text(code, encoding="utf-8")
        return (
            {
                "modality": "table",
                "factory": self.name.rpartition(":")[2],
                "built_in": self.name in BUILT_IN,
                "args": self.args,
                "decimal": self.decimal,
                "columns": self.columns,
            }
            | ({"in_memory": True} if isinstance(self.name, InMemory) else {})
            | ({"members": members} if members else {})
            | ({"series": self.series} if self.series else {})
        )

    def forward(self, cells: Tensor) -> Tensor:
        outputs: Tensor = self.table(cells)
        return outputs

    def inputs_for(self, other: TableModel) -> Callable[[Tensor], Tensor]:
        require_same_kinds(self.columns, other.columns)
        return Recoding(self.columns, respelt(other.columns, self.columns))

    def joinable(self, other: TableModel) -> nn.Module | None:
        require_same_kinds(self.columns, other.columns)
        return other if self.name == other.name == "additive" else None

    @torch.no_grad()
    def join(self, own: Tensor, parts: Sequence[Part]) -> None:
        device = self.table.start.bias.device
        whole: Any = [Part(self.cpu(), torch.diag(own), torch.zeros_like(own)), *parts]
        join_additive(
            self.table, self.columns, [(part.module.table, part.module.columns, *part[1:]) for part in whole]
        )
        self.to(device)

    @torch.no_grad()
    def rebuild(self, columns: Sequence[Column]) -> None:
        """Take other descriptions of the same columns. An additive model still gives what it gave, and
        any other starts anew."""
        old, before, size = self.table, self.columns, self.num_outputs
        device = old.start.bias.device
        self.columns = columns
        self.table = TableNetwork(columns, size, BUILT_IN[self.name], **self.args).eval()
        for at, (was, now) in enumerate(zip(before, columns, strict=True)):
            if was == now:
                self.table.encoding.copy_column(old.cpu().encoding, at)
        if self.name == "additive":
            join_additive(self.table, columns, [(old.cpu(), before, torch.eye(size), torch.zeros(size))])
        self.to(device)

    @property
    def feature_groups(self) -> Tensor | None:
        """The ramps of a column go together, and each flag stands alone."""
        if self.name != "additive":
            return None
        ramps, size = self.table.encoding.ramp_columns.cpu(), len(self.table.encoding.means)
        flags = len(self.columns) + torch.arange(size - len(ramps))
        return torch.cat([ramps, flags, torch.full((self.num_outputs,), -1)])

    def knots(self, column: int) -> Tensor:
        """Of a number, on the CPU. There is only one while its range is unknown."""
        encoding = self.table.encoding
        own = encoding.ramp_columns == column
        ends: Tensor = torch.cat([encoding.lows[own], encoding.highs[own]]).unique()
        return ends.cpu()

    def made_up_inputs(self, count: int) -> Tensor:
        """Columns are independent, and a number is as likely to lie between any two neighbouring knots."""
        cells, missing = torch.rand(2, count, len(self.columns), generator=torch.Generator().manual_seed(0))
        for at, column in enumerate(self.columns):
            if "categories" in column:
                cells[:, at] = (cells[:, at] * column["flags"]).floor()
            elif column["ramps"]:
                knots = self.knots(at)
                places = cells[:, at] * (len(knots) - 1)
                cells[:, at] = knots[places.long()].lerp(knots[places.ceil().long()], places.frac())
        inputs: Tensor = cells.masked_fill(missing < _MISSING_AMONG_MADE_UP, math.nan)
        return inputs

    @property
    def preprocessing(self) -> object:
        return self.columns

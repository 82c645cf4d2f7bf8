"""A model of a table's rows: their encoding, a start that was fitted on public rows, and a network on both.

This file is released with the model, and imports nothing of mixmin. `load(folder).predict(rows)` runs it.
"""

from __future__ import annotations

import json
import math
import runpy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_model
from torch import Tensor, nn

MOST_TREES, TREE_DEPTH = 100, 5
MISSING = 1.5
"""The flag of a missing value. Whether something was measured often says more than one ramp of it."""

Column = Mapping[str, Any]
"""`name`; `ramps` for a number; or `categories`, of which the first `flags` have a feature of their own."""


def additive(num_features: int, num_classes: int) -> nn.Module:
    layer = nn.Linear(num_features, num_classes)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def mlp(num_features: int, num_classes: int, width: int = 64) -> nn.Module:
    return nn.Sequential(nn.Linear(num_features, width), nn.ReLU(), nn.Linear(width, num_classes))


BUILT_IN: dict[str, Callable[..., nn.Module]] = {"additive": additive, "mlp": mlp}


class Encoding(nn.Module):
    """From [rows, columns] to features, each of which follows from one cell and is centred.

    A cell is a number or a category's index. NaN is missing, and infinity says nothing: all its features are
    0. A number has ramps, which rise from 0 to 1 between neighbouring knots and are flat outside them. Each
    column has a flag for a missing value, and a category's column has one for each common category.
    """

    ramp_columns: Tensor
    flag_columns: Tensor
    flag_values: Tensor
    lows: Tensor
    highs: Tensor
    means: Tensor

    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__()
        ramps = [at for at, column in enumerate(columns) for _ in range(column.get("ramps", 0))]
        flags = [(at, value) for at, column in enumerate(columns) for value in range(column.get("flags", 0))]
        pairs = torch.tensor(flags, dtype=torch.long).view(-1, 2)
        self.register_buffer("ramp_columns", torch.tensor(ramps, dtype=torch.long), persistent=False)
        self.register_buffer("flag_columns", pairs[:, 0], persistent=False)
        self.register_buffer("flag_values", pairs[:, 1].float(), persistent=False)
        self.register_buffer("lows", torch.zeros(len(ramps)))
        self.register_buffer("highs", torch.zeros(len(ramps)))
        self.register_buffer("means", torch.zeros(len(ramps) + len(columns) + len(flags)))

    def uncentred(self, cells: Tensor, *, with_categories: bool = True) -> Tensor:
        """The ramps, the flags of missing values and those of categories, with NaN where nothing is known."""
        numbers, widths = cells[:, self.ramp_columns], self.highs - self.lows
        ramps = ((numbers - self.lows) / widths).clamp(0, 1)
        parts = [
            ramps.where(numbers.isfinite() & (widths > 0), math.nan),
            (MISSING * cells.isnan()).where(~cells.isinf(), math.nan),
        ]
        if with_categories:
            codes = cells[:, self.flag_columns]
            parts.append((codes == self.flag_values).float().where(~codes.isinf(), math.nan))
        return torch.cat(parts, dim=1)

    def forward(self, cells: Tensor, *, with_categories: bool = True) -> Tensor:
        features = self.uncentred(cells, with_categories=with_categories)
        return (features - self.means[: features.shape[1]]).nan_to_num()


class Start(nn.Module):
    """What public rows say: a curve for each number, an effect for each category, and boosted trees."""

    category_columns: Tensor
    offsets: Tensor
    slopes: Tensor
    effects: Tensor
    bias: Tensor
    num_trees: Tensor
    splits: Tensor
    thresholds: Tensor
    leaves: Tensor

    def __init__(self, columns: Sequence[Column], num_outputs: int) -> None:
        super().__init__()
        sizes = {at: len(column["categories"]) for at, column in enumerate(columns) if "categories" in column}
        # The effect at index 0 stays 0, and is that of every cell which holds no known category.
        ends = torch.tensor([1, *sizes.values()]).cumsum(0)
        self.register_buffer("category_columns", torch.tensor([*sizes], dtype=torch.long), persistent=False)
        self.register_buffer("offsets", ends[:-1], persistent=False)
        num_slopes = sum(column.get("ramps", 0) + 1 for column in columns)
        self.register_buffer("slopes", torch.zeros(num_slopes, num_outputs))
        self.register_buffer("effects", torch.zeros(int(ends[-1]), num_outputs))
        self.register_buffer("bias", torch.zeros(num_outputs))
        # Each tree is full, and the children of node i are 2i and 2i + 1.
        self.register_buffer("num_trees", torch.tensor(0))
        self.register_buffer("splits", torch.zeros(MOST_TREES, 2**TREE_DEPTH, dtype=torch.long))
        self.register_buffer("thresholds", torch.zeros(MOST_TREES, 2**TREE_DEPTH))
        self.register_buffer("leaves", torch.zeros(MOST_TREES, 2**TREE_DEPTH, num_outputs))

    def forward(self, cells: Tensor, features: Tensor) -> Tensor:
        effects = self.effects[self.categories(cells)].sum(dim=1)
        outputs = self.bias + features[:, : len(self.slopes)] @ self.slopes + effects
        ordered = self.ordered(cells)
        for tree in range(int(self.num_trees)):
            outputs = outputs + self.leaves[tree].index_select(0, self.leaf(tree, ordered))
        return outputs

    def categories(self, cells: Tensor) -> Tensor:
        """[rows, columns of categories]: indices into `effects`."""
        codes = cells[:, self.category_columns]
        return (codes + self.offsets).where(codes.isfinite(), 0).long().clamp(0, len(self.effects) - 1)

    def ordered(self, cells: Tensor) -> Tensor:
        """What the trees split: a category's effect stands for it, and a missing number is the lowest."""
        numbers = cells.where(cells.isfinite(), -2e30)
        return numbers.index_copy(1, self.category_columns, self.effects[self.categories(cells), 0])

    def leaf(self, tree: int, ordered: Tensor) -> Tensor:
        nodes = torch.ones(len(ordered), dtype=torch.long, device=ordered.device)
        for _ in range(TREE_DEPTH):
            values = ordered.gather(1, self.splits[tree].index_select(0, nodes)[:, None])[:, 0]
            nodes = torch.add(values > self.thresholds[tree].index_select(0, nodes), nodes, alpha=2)
        leaves: Tensor = nodes - 2**TREE_DEPTH
        return leaves


class Recoding(nn.Module):
    """From the cells of some columns to those of others, by their names. What is lacking says nothing."""

    places: Tensor
    offsets: Tensor
    codes: Tensor

    def __init__(self, given: Sequence[Column], wanted: Sequence[Column]) -> None:
        super().__init__()
        at = {column["name"]: place for place, column in enumerate(given)}
        offsets, codes = [], [math.inf]
        for column in wanted:
            offsets.append(len(codes) if "categories" in column and column["name"] in at else 0)
            own = {name: float(index) for index, name in enumerate(column.get("categories", ()))}
            codes += (
                [own.get(name, math.inf) for name in given[at[column["name"]]]["categories"]]
                if offsets[-1]
                else []
            )
        self.register_buffer(
            "places", torch.tensor([at.get(one["name"], -1) for one in wanted]), persistent=False
        )
        self.register_buffer("offsets", torch.tensor(offsets), persistent=False)
        self.register_buffer("codes", torch.tensor(codes), persistent=False)

    def forward(self, cells: Tensor) -> Tensor:
        own = cells[:, self.places].where(self.places >= 0, math.inf)
        is_code = (self.offsets > 0) & own.isfinite()
        return self.codes[(own + self.offsets).where(is_code, 0).long()].where(is_code, own)


class Member(nn.Module):
    """An additive model that was joined into this one, with its own columns, knots and trees."""

    weight: Tensor
    bias: Tensor

    def __init__(
        self, given: Sequence[Column], num_outputs: int, columns: Sequence[Column], own_outputs: int
    ) -> None:
        super().__init__()
        self.described = {"columns": columns, "outputs": own_outputs}
        self.recoding, self.encoding, self.start = (
            Recoding(given, columns),
            Encoding(columns),
            Start(columns, own_outputs),
        )
        self.register_buffer("weight", torch.zeros(num_outputs, len(self.encoding.means) + own_outputs))
        self.register_buffer("bias", torch.zeros(num_outputs))

    def forward(self, cells: Tensor) -> Tensor:
        features = self.encoding(cells := self.recoding(cells))
        return torch.cat([features, self.start(cells, features)], dim=1) @ self.weight.T + self.bias


class TableNetwork(nn.Module):
    """`network` is given the encoding's features, and after them the outputs of the start and the members."""

    def __init__(
        self,
        columns: Sequence[Column],
        num_outputs: int,
        factory: Callable[..., nn.Module],
        members: Sequence[Mapping[str, Any]] = (),
        /,
        **args: Any,
    ) -> None:
        super().__init__()
        self.encoding, self.start = Encoding(columns), Start(columns, num_outputs)
        self.members = nn.ModuleList(
            Member(columns, num_outputs, one["columns"], one["outputs"]) for one in members
        )
        num_features = len(self.encoding.means) + num_outputs
        self.network = factory(num_features=num_features, num_classes=num_outputs, **args)

    def forward(self, cells: Tensor) -> Tensor:
        # The cells of one column may differ in their sixth digit, which half precision would lose.
        with torch.autocast(cells.device.type, enabled=False):
            features = self.encoding(cells.float())
            known = sum(
                (member(cells.float()) for member in self.members), self.start(cells.float(), features)
            )
            features = torch.cat([features, known], dim=1)
        outputs: Tensor = self.network(features)
        return outputs.float()


def coder(column: Column, values: Mapping[str, Any], decimal: str) -> Callable[[object], float]:
    """From a raw cell to the number that the network is given. `values` holds the functions of values.py."""
    if "categories" not in column:
        return lambda cell: values["read_number"](cell, decimal)
    indices = {values["read_cell"](name): float(index) for index, name in enumerate(column["categories"])}

    def code(cell: object) -> float:
        value = values["read_cell"](cell, decimal)
        return math.nan if value != value else indices.get(value, math.inf)

    return code


class Loaded:
    def __init__(self, folder: Path, network: nn.Module | None) -> None:
        self.description = described = json.loads((folder / "mixmin.json").read_bytes())
        self._values = runpy.run_path(str(folder / "values.py"))
        if network is not None:
            factories: Mapping[str, Any] = {described["factory"]: lambda **_: network}
        else:
            factories = BUILT_IN if described["built_in"] else runpy.run_path(str(folder / "model.py"))
        arguments = described["columns"], len(described["classes"]), factories[described["factory"]]
        self.network = TableNetwork(*arguments, described.get("members", ()), **described["args"]).eval()
        self.network(torch.zeros(1, len(described["columns"])))  # Lazy layers learn their sizes.
        load_model(self.network, folder / "model.safetensors")

    @torch.no_grad()
    def logits(self, rows: Iterable[Mapping[str, object]], decimal: str | None = None) -> Tensor:
        """[rows, outputs], for rows as `csv.DictReader` or `DataFrame.to_dict("records")` gives them."""
        columns, decimal = self.description["columns"], decimal or self.description["decimal"]
        coders = [coder(column, self._values, decimal) for column in columns]
        named = cache(partial(self._values["columns_named"], [column["name"] for column in columns]))
        cells = [
            [code(row[name]) for name, code in zip(named(tuple(row)), coders, strict=True)] for row in rows
        ]
        outputs: Tensor = self.network(torch.tensor(cells).view(-1, len(columns)))
        return outputs

    def predict(self, rows: Iterable[Mapping[str, object]], decimal: str | None = None) -> list[list[float]]:
        """For each row the classes' probabilities, or a regression's one number."""
        outputs, task = self.logits(rows, decimal).double(), self.description["task"]
        if task == "regression":
            label = self.description["label"]
            numbers: Tensor = label["centre"] + label["scale"] * outputs
            return numbers.clamp(label["low"], label["high"]).tolist()
        return (outputs.softmax(dim=1) if task == "multiclass" else outputs.sigmoid()).tolist()


def load(folder: str | Path, network: nn.Module | None = None) -> Loaded:
    """`network` is for a model that was a module in memory, and whose code is therefore not here."""
    return Loaded(Path(folder), network)

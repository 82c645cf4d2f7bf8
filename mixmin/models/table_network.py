"""A model of a table's rows, for training: their encoding, a start that was fitted on public rows, and a
network on both. `table_release` runs the same without torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mixmin.models.table_release import MISSING, NO_NUMBER, TREE_DEPTH, Column, layout, recoding

MOST_TREES = 100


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
        ramps, flags, flagged = map(torch.from_numpy, layout(columns))
        self.register_buffer("ramp_columns", ramps, persistent=False)
        self.register_buffer("flag_columns", flags, persistent=False)
        self.register_buffer("flag_values", flagged.float(), persistent=False)
        self.register_buffer("lows", torch.zeros(len(ramps)))
        self.register_buffer("highs", torch.zeros(len(ramps)))
        self.register_buffer("means", torch.zeros(len(ramps) + len(columns) + len(flags)))

    def features_of(self, column: int) -> Tensor:
        places = torch.arange(
            len(self.means) - len(self.lows) - len(self.flag_columns), device=self.means.device
        )
        return torch.cat([self.ramp_columns, places, self.flag_columns]) == column

    def copy_column(self, other: Encoding, column: int) -> None:
        ours, theirs = self.ramp_columns == column, other.ramp_columns == column
        self.lows[ours], self.highs[ours] = other.lows[theirs], other.highs[theirs]
        self.means[self.features_of(column)] = other.means[other.features_of(column)]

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
        numbers = cells.where(cells.isfinite(), NO_NUMBER)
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
        for name, values in zip(("places", "offsets", "codes"), recoding(given, wanted), strict=True):
            self.register_buffer(name, torch.from_numpy(values), persistent=False)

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

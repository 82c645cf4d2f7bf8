"""Joining additive models of a table exactly, whatever their columns, knots and trees."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mixmin.data.tables.values import plain, read_category
from mixmin.errors import InputError
from mixmin.models.table_network import Member, TableNetwork
from mixmin.models.table_release import Column

Additive = tuple[TableNetwork, Sequence[Column], Tensor, Tensor]
"""A model, its columns, the matrix by which its outputs count, and a shift."""


def respelt(columns: Sequence[Column], like: Sequence[Column]) -> list[Column]:
    """With the names and the categories spelt as in `like`, where that has them."""
    known, found = {plain(column["name"]): column for column in like}, list[Column]()
    for column in columns:
        ours = known.get(plain(column["name"]), column)
        spellings = {read_category(name): name for name in ours.get("categories", ())}
        names = [spellings.get(read_category(name), name) for name in column.get("categories", ())]
        found.append(
            {**column, "name": ours["name"]} | ({"categories": names} if "categories" in column else {})
        )
    return found


def require_same_kinds(columns: Sequence[Column], others: Sequence[Column]) -> None:
    """A column of which nothing was found has neither kind."""
    for one, other in ((columns, others), (others, columns)):
        numbers = {plain(column["name"]) for column in one if column.get("ramps")}
        if both := [own["name"] for own in other if "categories" in own and plain(own["name"]) in numbers]:
            raise InputError(f"the column {both[0]!r} holds numbers in one model and categories in another")


def join_additive(table: TableNetwork, columns: Sequence[Column], models: Sequence[Additive]) -> None:
    """Make `table` their sum. Members that differ only in their weights become one, so a model does not grow
    by being joined with its own descendants."""
    members: list[Member] = []
    for new in (member for model in models for member in _as_members(columns, *model)):
        if same := next((old for old in members if _have_one_form(old, new)), None):
            same.weight += new.weight
            same.bias += new.bias
        elif new.weight.any() or new.bias.any():
            members.append(new)
    table.members = nn.ModuleList(members)
    for tensor in (*table.start.state_dict().values(), *table.network.parameters()):
        tensor.zero_()
    size = len(table.start.bias)
    table.network.get_parameter("weight")[:, -size:] = torch.eye(size) * bool(members)


def _as_members(
    given: Sequence[Column], table: TableNetwork, columns: Sequence[Column], matrix: Tensor, shift: Tensor
) -> Iterator[Member]:
    head, size = table.network.state_dict(), len(table.start.bias)
    earlier: Any = table.members
    weight = matrix @ head["weight"]
    parts = [(table, columns, weight, matrix @ head["bias"] + shift)] + [
        (own, own.described["columns"], weight[:, -size:] @ own.weight, weight[:, -size:] @ own.bias)
        for own in earlier
    ]
    for source, its_columns, its_weight, bias in parts:
        member = Member(given, len(matrix), respelt(its_columns, given), len(source.start.bias))
        member.encoding.load_state_dict(source.encoding.state_dict())
        member.start.load_state_dict(source.start.state_dict())
        member.weight, member.bias = its_weight.clone(), bias.clone()
        if not any(tensor.any() for tensor in source.start.state_dict().values()):
            member.weight[:, -len(source.start.bias) :] = 0
        yield member


def _have_one_form(one: Member, other: Member) -> bool:
    states = ([*own.encoding.state_dict().values(), *own.start.state_dict().values()] for own in (one, other))
    return one.described == other.described and all(map(torch.equal, *states))

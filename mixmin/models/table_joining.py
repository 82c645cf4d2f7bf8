"""Joining additive models of a table exactly, whatever their columns, knots and trees."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from mixmin.config.data import MAX_COLUMNS
from mixmin.data.tables.values import plain, read_cell
from mixmin.errors import InputError
from mixmin.models.table_network import Column, Member, TableNetwork

MAX_CATEGORIES = 10_000
_MOST_NUMBERS = 10**9

Additive = tuple[TableNetwork, Sequence[Column], Tensor, Tensor]
"""A model, its columns, the matrix by which its outputs count, and a shift."""


def respelt(columns: Sequence[Column], like: Sequence[Column]) -> list[Column]:
    """With the names and the categories spelt as in `like`, where that has them."""
    known, found = {plain(column["name"]): column for column in like}, list[Column]()
    for column in columns:
        ours = known.get(plain(column["name"]), column)
        if ("categories" in ours) != ("categories" in column):
            raise InputError(
                f"the column {ours['name']!r} holds numbers in one model and categories in another"
            )
        spellings = {read_cell(name): name for name in ours.get("categories", ())}
        names = [spellings.get(read_cell(name), name) for name in column.get("categories", ())]
        found.append(
            {**column, "name": ours["name"]} | ({"categories": names} if "categories" in column else {})
        )
    return found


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


class _Column(BaseModel, extra="forbid", strict=True):
    name: str
    ramps: Annotated[int, Field(ge=0, le=64)] = 0
    categories: Annotated[list[str], Field(max_length=MAX_CATEGORIES)] = []
    flags: Annotated[int, Field(ge=0, le=MAX_CATEGORIES)] = 0


class _Member(BaseModel, strict=True):
    columns: Annotated[list[_Column], Field(min_length=1, max_length=MAX_COLUMNS)]
    outputs: Annotated[int, Field(ge=1, le=100_000)]


class _Described(BaseModel, strict=True):
    members: Annotated[list[_Member], Field(max_length=1000)]
    decimal: Literal[".", ","]
    width: Annotated[int, Field(ge=1, le=65_536)]


def require_plausible(described: Mapping[str, Any]) -> None:
    """Before anything is built, since a description may come from anywhere."""
    own = {"columns": described["columns"], "outputs": len(described["classes"])}
    width = described["args"].get("width", 1) if described["built_in"] else 1
    found = _Described.model_validate(
        {"members": [own, *described.get("members", ())], "decimal": described["decimal"], "width": width}
    )
    sizes = (
        (3200 + sum(one.ramps + one.flags + len(one.categories) for one in member.columns))
        * (member.outputs + width)
        for member in found.members
    )
    if sum(sizes) > _MOST_NUMBERS:
        raise ValueError("it describes a model that is too large")

"""Rows over time, as one record each.

Guarantee: a record follows from the rows that have its unit's id and its own, and from no others.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixmin.config.data import Data
from mixmin.data import cells
from mixmin.data.disk_array import Indices
from mixmin.data.numbers import number_in
from mixmin.data.tables.blocks import Block, Distinct
from mixmin.data.tables.row import Column, spellings
from mixmin.data.tables.values import coder, read_cell, summary_of, summary_rows
from mixmin.errors import InputError


def summarised(
    rows: Iterable[Block], spec: Data, inputs: Mapping[str, Column], further: Sequence[Column]
) -> Block:
    """`inputs` has each summary's column. A record's rows must agree in the `further` ones, or be empty."""
    assert spec.series is not None
    blocks, series = list(rows), spec.series
    ids = [
        _whole(blocks, name, cells.unit_id)
        for name in dict.fromkeys((spec.unit or series.record, series.record))
    ]
    keys = [
        np.unique(np.array(values, dtype=object), return_inverse=True)[1][places] for values, places in ids
    ]
    _, first, records = np.unique(keys[0] * len(keys[0]) + keys[-1], return_index=True, return_inverse=True)
    first, records = np.sort(first), np.argsort(np.argsort(first))[records]
    times = np.concatenate([_times(block, series.time, spec.decimal) for block in blocks])
    times[times > (math.inf if series.until is None else series.until)] = math.nan
    starts = np.cumsum([0, *(len(block.rows) for block in blocks)])

    def locate(row: int) -> str:
        at = int(np.searchsorted(starts, row, side="right")) - 1
        return blocks[at].locate(blocks[at].rows[row - starts[at]])

    summaries: dict[Column, Any] = {}
    typed, written = dict[str, NDArray[np.float64]](), dict[str, Distinct]()
    for name, column in inputs.items():
        if not any(block.has(column) for block in blocks):
            continue
        if column not in summaries:
            numbers = np.concatenate([_numbers(block, column, spec.decimal) for block in blocks])
            texts = _cells(blocks, column) if np.isinf(numbers).any() else []
            summaries[column] = numbers, summary_rows(records, times, numbers, len(first), texts)
        numbers, own = summaries[column]
        if (kind := summary_of(name)[1]) != "last":
            typed[name] = own[kind]
        elif all(block.numbers(column) is not None for block in blocks):
            typed[name] = np.append(numbers, math.nan)[own[kind]]
        else:
            values, places = _whole(blocks, column, lambda cell: cell)
            written[name] = [*values, None], np.append(places, len(values))[own[kind]]
    for column in (one for one in further if any(block.has(one) for block in blocks)):
        written[spellings(column)[0]] = _shared(blocks, column, records, locate)

    def fetch(column: Column) -> Distinct:
        name = spellings(column)[0]
        return written[name] if name in written else (typed[name].tolist(), np.arange(len(first)))

    header = {name: name for name in (*blocks[0].cells, *typed, *written)}
    own_parts = (
        np.arange(len(first)),
        fetch,
        lambda at: locate(int(first[at])),
        lambda column: typed.get(spellings(column)[0]),
    )
    return Block(header, blocks[0].location, blocks[0].folder, *own_parts)


def _whole(blocks: Sequence[Block], column: Column, parse: Any) -> Distinct:
    values: list[Any] = []
    places = []
    for block in blocks:
        own, at = block.column(column, parse)
        places.append(at + len(values))
        values += own
    return values, np.concatenate(places)


def _cells(blocks: Sequence[Block], column: Column) -> list[object]:
    values, places = _whole(blocks, column, lambda cell: cell)
    return [values[place] for place in places]


def _times(block: Block, column: str, decimal: str) -> NDArray[np.float64]:
    if (times := block.numbers(column)) is None:
        values, places = block.column(column, partial(number_in, decimal=decimal))
        times = np.array(values)[places]
    if np.isnan(times).any():
        raise InputError(
            f"{block.locate(block.rows[np.isnan(times).argmax()])}, column {column!r}: the time is missing"
        )
    return times


def _numbers(block: Block, column: Column, decimal: str) -> NDArray[np.float64]:
    if (numbers := block.numbers(column)) is not None:
        return numbers
    code = coder({"found": True}, decimal)

    def parse(cell: object) -> float:
        try:
            return code(cell)
        except ValueError as error:
            raise InputError(str(error)) from None

    values, places = block.column(column, parse)
    return np.asarray(np.array(values)[places])


def _shared(blocks: Sequence[Block], column: Column, records: Indices, locate: Any) -> Distinct:
    """The one value that each record has in this column."""
    values, places = _whole(blocks, column, lambda cell: cell)
    meanings = np.array([str(read_cell(value)) for value in values], dtype=object)
    codes = np.unique(meanings, return_inverse=True)[1][places]
    filled = np.flatnonzero((meanings != "nan")[places])
    chosen = np.unique(records, return_index=True)[1]
    chosen[records[filled]] = filled
    if (differing := filled[codes[filled] != codes[chosen[records[filled]]]]).size:
        raise InputError(
            f"{locate(differing[0])}, column {spellings(column)[0]!r}: the rows of one record have different "
            "values; give the record's value in all of them, or in only one"
        )
    return values, places[chosen]

"""Records whose inputs are some columns of a table."""

from __future__ import annotations

import hashlib
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from mixmin.config.data import Data, Public
from mixmin.data import cells
from mixmin.data.disk_array import DiskArray, MemoryArray
from mixmin.data.labels import LabelReader
from mixmin.data.records import Records, Strings, string_array
from mixmin.data.tables.blocks import Block, read_blocks
from mixmin.data.tables.row import Column
from mixmin.data.tables.values import plain, read_cell
from mixmin.data.units import person_doubts
from mixmin.errors import InputError

ABSENT = math.inf
"""In place of a column that a public set lacks. No cell is read as this."""

Code = Callable[[object], float]
"""From a cell to the number that a model is given for it. It may raise a `ValueError`."""


@dataclass
class TableRows:
    """The rows that `where` keeps, and what this set calls the columns and their categories."""

    spec: Data
    inputs: Sequence[str]
    cache: Path
    further: Sequence[Column] = ()
    names: dict[str, Column] = field(init=False)
    """Of the inputs that the set may have."""

    def __post_init__(self) -> None:
        public = self.spec if isinstance(self.spec, Public) else None
        aliases = public.aliases if public else {}
        self._aliases = {plain(written): meant for written, meant in aliases.items()}
        chosen = set(map(plain, public.columns if public and public.columns else self.inputs))
        self.names = {}
        for name in self.inputs:
            spellings = (*(own for own, meant in aliases.items() if plain(meant) == plain(name)), name)
            if chosen & set(map(plain, spellings)):
                self.names[name] = spellings
        self.may_lack_inputs = bool(public and not public.columns)

    def __iter__(self) -> Iterator[Block]:
        spec, is_empty = self.spec, True
        for block in read_blocks(spec, [*self.names.values(), *self.further, *spec.where], self.cache):
            for column, wanted in spec.where.items():
                values, places = block.column(column, cells.folded)
                kept = set(map(cells.folded, wanted))
                block = block.select(np.array([value in kept for value in values], dtype=np.bool_)[places])
            if len(block.rows):
                is_empty = False
                yield block
        if is_empty:
            raise InputError(f"{spec.path} has no rows" + (f" where {spec.where}" if spec.where else ""))

    def meant(self, cell: object) -> object:
        return self._aliases.get(plain(cell), cell) if self._aliases and isinstance(cell, str) else cell


def read_table(
    spec: Data,
    codes: Mapping[str, Code],
    cache: Path,
    *,
    labels: LabelReader | None,
    keep: Sequence[str] = (),
) -> Records[DiskArray]:
    """Read and check every row. `codes` has the inputs, in the model's order.

    Guarantee: all that is read of a row depends on that row's cells and on `codes` alone. Its `contents`,
    which place it in a partition if there is no unit, depend on which columns are inputs, and not on how
    they are coded, on their order or on the file's format.
    """
    text = ({spec.unit: cells.unit_id} if spec.unit else {}, dict.fromkeys(keep, cells.text))
    label_columns = labels.columns if labels else []
    rows = TableRows(spec, list(codes), cache, [*text[0], *label_columns, *keep])
    inputs, contents, patterns, num_patterns = [], [], [], 0
    strings: tuple[dict[str, list[Strings]], ...] = tuple({column: [] for column in one} for one in text)
    unseen = dict.fromkeys(codes)
    doubts: tuple[str, ...] = ()
    for block in rows:
        doubts = doubts or person_doubts(spec, block)
        values = np.full((len(block.rows), len(codes)), np.nan, dtype=np.float32)
        keys = np.zeros(values.shape, dtype="<u8")
        for at, (name, code) in enumerate(codes.items()):
            if name in rows.names and block.has(rows.names[name]):
                unseen.pop(name, None)
                parsed, places = block.column(rows.names[name], partial(_parse, rows, code))
                values[:, at] = np.array([value for value, _ in parsed])[places]
                keys[:, at] = np.frombuffer(b"".join(key for _, key in parsed), dtype="<u8")[places]
        inputs.append(values)
        contents += _hashes(keys[:, np.argsort([plain(name) for name in codes])])
        for parsers, found in zip(text, strings, strict=True):
            for column, parse in parsers.items():
                written, places = block.column(column, parse)
                found[column].append(string_array(written)[places])
        if labels:
            distinct, places = block.distinct_rows(label_columns)
            for row in distinct:
                labels.add(row)
            patterns.append(places + num_patterns)
            num_patterns += int(places.max()) + 1

    store = np.concatenate(inputs)
    for name in unseen:
        if name in rows.names and not rows.may_lack_inputs:
            block.read(name, str)  # It raises, and suggests a name.
        store[:, list(codes).index(name)] = ABSENT
    names: tuple[str, ...] = ()
    if labels:
        declared = getattr(spec, "classes", ())
        names = declared or labels.names_seen()
        doubts += labels.doubts(declared)
    return Records(
        store=MemoryArray(store),
        rows=np.arange(len(store)),
        contents=string_array(contents),
        ids=np.concatenate(strings[0][spec.unit]) if spec.unit else None,
        labels=labels.matrix(names)[np.concatenate(patterns)]
        if labels
        else np.empty((len(store), 0), np.int8),
        label_names=names,
        attributes={column: np.concatenate(parts) for column, parts in strings[1].items()},
        doubts=doubts,
    )


def _parse(rows: TableRows, code: Code, cell: object) -> tuple[float, bytes]:
    """What the model is given, and eight bytes that tell the cell from others. An empty one's are zeros."""
    cell = rows.meant(cell)
    try:
        coded, value = code(cell), read_cell(cell, rows.spec.decimal)
    except ValueError as error:
        raise InputError(str(error)) from None
    if isinstance(value, str):
        return coded, hashlib.blake2b(value.encode(errors="surrogatepass"), digest_size=8).digest()
    if math.isnan(value):
        return coded, bytes(8)
    # A table may be saved in single precision, but a long code must stay apart from its neighbours.
    return coded, struct.pack("<d", value) if abs(value) >= 2**24 else struct.pack("<ff", value, 1)


def _hashes(keys: np.ndarray) -> list[str]:
    data, width = keys.tobytes(), keys[0].nbytes
    starts = range(0, len(data), width)
    return [hashlib.blake2b(data[start : start + width], digest_size=12).hexdigest() for start in starts]

"""Records whose inputs are some columns of a table."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixmin.config.data import Data, Public
from mixmin.data import cells
from mixmin.data.disk_array import DiskArray, MemoryArray
from mixmin.data.labels import LabelReader
from mixmin.data.records import CODES, Records, Strings, string_array
from mixmin.data.tables.blocks import Block, read_blocks
from mixmin.data.tables.row import Column
from mixmin.data.tables.series import summarised
from mixmin.data.tables.values import code_in, coder, plain, read_category, read_cell, summary_of
from mixmin.data.units import person_doubts
from mixmin.errors import InputError

ABSENT = math.inf
"""In place of a column that a public set lacks. No cell is read as this."""

TEXT_OF = "text of "
"""Before a column's name, the attribute with its cells that are no plain numbers, and None for the others."""

_MOST_FAULTS = 50

Described = Mapping[str, Any]
"""A column as a model describes it."""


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
        if self.spec.series:
            raw = [*dict.fromkeys(summary_of(name)[0] for name in self.inputs)]
            further = [*self.further, self.spec.series.record, self.spec.series.time]
            self._over_time = TableRows(
                self.spec.model_copy(update={"series": None}), raw, self.cache, further
            )
            self.names = {name: name for name in self.inputs if summary_of(name)[0] in self._over_time.names}

    def __iter__(self) -> Iterator[Block]:
        spec, is_empty = self.spec, True
        if spec.series:
            inner = self._over_time
            yield summarised(
                inner, spec, {name: inner.names[summary_of(name)[0]] for name in self.names}, self.further
            )
            return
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
    columns: Sequence[Described],
    cache: Path,
    *,
    labels: LabelReader | None,
    keep: Sequence[str] = (),
    as_text: Mapping[str, bool] = {},
) -> Records[DiskArray]:
    """Read and check every row. The inputs in `as_text` may yet turn out to hold categories, or are known to.

    Guarantee: all that is read of a row depends on that row's cells and on `columns` alone. Its `contents`,
    which place it in a partition if there is no unit, depend on which columns are inputs, and not on how
    they are coded, on their order or on the file's format.
    """
    text = ({spec.unit: cells.unit_id} if spec.unit else {}, dict.fromkeys(keep, cells.text))
    label_columns = labels.columns if labels else []
    rows = TableRows(spec, [column["name"] for column in columns], cache, [*text[0], *label_columns, *keep])
    coded, contents, patterns, num_patterns = Coded(rows, columns), [], [], 0
    strings: tuple[dict[str, list[Strings]], ...] = tuple({column: [] for column in one} for one in text)
    texts: dict[str, list[Strings | int]] = {name: [] for name in as_text}
    doubts, codes = tuple[str, ...](), list[Strings]()
    categorical = {*as_text, *(column["name"] for column in columns if "categories" in column)}
    for block in rows:
        doubts = doubts or person_doubts(spec, block)
        coded.add(block)
        contents += [] if coded.faults else _hashes(_keys(rows, block))
        codes += [] if coded.faults else [_codes(rows, block, categorical)]
        for name, is_category in as_text.items() if not coded.faults else ():
            texts[name].append(_texts(rows, block, name, is_category=is_category))
        for parsers, found in zip(text, strings, strict=True):
            for name, parse in parsers.items():
                with coded.noting(name):
                    written, places = block.column(name, parse)
                    found[name].append(string_array(written)[places])
        if labels:
            with coded.noting("its labels"):
                distinct, places = block.distinct_rows(label_columns)
                for row in distinct:
                    labels.add(row)
                patterns.append(places + num_patterns)
                num_patterns += int(places.max()) + 1

    store, names = coded.whole(), tuple[str, ...]()
    if labels:
        declared = getattr(spec, "classes", ())
        names = declared or labels.names_seen()
        doubts += labels.doubts(declared)
    attributes = {column: np.concatenate(parts) for column, parts in strings[1].items()}
    attributes[CODES] = np.concatenate(codes)
    for name, own in texts.items():
        if not all(isinstance(part, int) for part in own):
            filled = [np.full(part, None) if isinstance(part, int) else part for part in own]
            attributes[TEXT_OF + name] = np.concatenate(filled)
    return Records(
        store=MemoryArray(store),
        rows=np.arange(len(store)),
        contents=string_array(contents),
        ids=np.concatenate(strings[0][spec.unit]) if spec.unit else None,
        labels=labels.matrix(names)[np.concatenate(patterns)]
        if labels
        else np.empty((len(store), 0), np.int8),
        label_names=names,
        attributes=attributes,
        doubts=doubts,
    )


class Coded:
    """What a model is given of each row. It gathers the first fault of each column, for one message."""

    def __init__(self, rows: TableRows, columns: Sequence[Described]) -> None:
        self._rows, self._columns, self._parts = rows, columns, list[NDArray[np.float32]]()
        self._coders = [coder(column, rows.spec.decimal) for column in columns]
        self._unseen = {column["name"]: at for at, column in enumerate(columns)}
        self.faults: dict[str, str] = {}

    @contextmanager
    def noting(self, name: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.faults.setdefault(name, str(error))

    def add(self, block: Block) -> None:
        values = np.full((len(self._columns), len(block.rows)), np.nan, dtype=np.float32)
        for own, column, code in zip(values, self._columns, self._coders, strict=True):
            if (spelt := self._rows.names.get(column["name"])) and block.has(spelt):
                self._unseen.pop(column["name"], None)
                with self.noting(column["name"]):
                    if "categories" in column or (numbers := block.numbers(spelt)) is None:
                        parsed, places = block.column(spelt, partial(self._parse, code))
                        numbers = np.array(parsed)[places]
                    own[:] = numbers
        self._parts.append(values.T)
        self._last = block

    def whole(self) -> NDArray[np.float32]:
        store = np.concatenate(self._parts)
        for name, at in self._unseen.items():
            if name in self._rows.names and not self._rows.may_lack_inputs:
                with self.noting(name):
                    self._last.read(summary_of(name)[0] if self._rows.spec.series else name, str)
            store[:, at] = ABSENT
        raise_all(self.faults.values())
        return np.ascontiguousarray(store)

    def _parse(self, code: Callable[[object], float], cell: object) -> float:
        try:
            return code(self._rows.meant(cell))
        except ValueError as error:
            raise InputError(str(error)) from None


def raise_all(faults: Iterable[str]) -> None:
    if distinct := [*dict.fromkeys(faults)]:
        more = [f"and {len(distinct) - _MOST_FAULTS} more columns"] * (len(distinct) > _MOST_FAULTS)
        raise InputError("\n".join([*distinct[:_MOST_FAULTS], *more]))


def _texts(rows: TableRows, block: Block, name: str, *, is_category: bool) -> Strings | int:
    """Or only the number of rows, if all are plain numbers."""
    spelt = rows.names.get(name)
    if not (spelt and block.has(spelt)) or (not is_category and block.numbers(spelt) is not None):
        return len(block.rows)
    written, places = block.column(spelt, partial(category_text, rows.spec.decimal, is_category))
    return np.array(written, dtype=object)[places] if any(written) else len(block.rows)


def _codes(rows: TableRows, block: Block, names: Iterable[str]) -> Strings:
    codes = np.full(len(block.rows), "", dtype=object)
    for name in sorted(names, key=plain):
        if (spelt := rows.names.get(name)) and block.has(spelt) and block.numbers(spelt) is None:
            written, places = block.column(spelt, code_in)
            if any(written):
                codes += string_array([code and f"{plain(name)}={code};" for code in written])[places]
    return codes


def category_text(decimal: str, of_numbers_too: bool, cell: object) -> str | None:
    """One spelling for all that are the same category, so that no row's own is ever released."""
    value = read_category(cell, decimal)
    return value if isinstance(value, str) else cells.text(value) or None if of_numbers_too else None


def _keys(rows: TableRows, block: Block) -> NDArray[np.uint64]:
    """Eight bytes that tell each cell from others. An empty one's are zeros."""
    keys = np.zeros((len(block.rows), len(rows.inputs)), dtype="<u8")
    for own, name in zip(keys.T, sorted(rows.inputs, key=plain), strict=True):
        if not (spelt := rows.names.get(name)) or not block.has(spelt):
            continue
        if (numbers := block.numbers(spelt)) is not None:
            own[:] = _keys_of_numbers(numbers)
            continue
        values, places = block.column(spelt, lambda cell: read_cell(rows.meant(cell), rows.spec.decimal))
        distinct = _keys_of_numbers(np.array([0.0 if isinstance(one, str) else one for one in values]))
        for at, value in enumerate(values):
            if isinstance(value, str):
                hashed = hashlib.blake2b(value.encode(errors="surrogatepass"), digest_size=8)
                distinct[at] = int.from_bytes(hashed.digest(), "little")
        own[:] = distinct[places]
    return keys


def _keys_of_numbers(numbers: NDArray[np.float64]) -> NDArray[np.uint64]:
    """A table may be saved in single precision, but a long code must stay apart from its neighbours."""
    short = np.stack([numbers, np.ones_like(numbers)], axis=1).astype("<f4").view("<u8")[:, 0]
    keys = np.where(np.abs(numbers) >= 2**24, numbers.astype("<f8").view("<u8"), short)
    return np.asarray(keys * ~np.isnan(numbers))


def _hashes(keys: np.ndarray) -> list[str]:
    data, width = keys.tobytes(), keys[0].nbytes
    starts = range(0, len(data), width)
    return [hashlib.blake2b(data[start : start + width], digest_size=12).hexdigest() for start in starts]

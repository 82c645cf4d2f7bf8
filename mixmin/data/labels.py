"""From label cells to a matrix of positive, negative and unknown."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixmin.config.data import Data, Private
from mixmin.data.cells import folded, number, text
from mixmin.data.tables.row import Column, Row
from mixmin.errors import InputError, suggest

log = logging.getLogger("mixmin")

POSITIVE, NEGATIVE, UNKNOWN = 1, 0, -1
Labels = NDArray[Any]
"""[records, labels]: the three values above as int8, or for regression numbers with NaN for unknown."""

_MEANINGS = {"positive": POSITIVE, "negative": NEGATIVE, "unknown": UNKNOWN}
_FLAGS = dict.fromkeys(("1", "true", "yes", "y", "t", "positive"), POSITIVE) | dict.fromkeys(
    ("0", "false", "no", "n", "f", "negative"), NEGATIVE
)
_BLANKS = frozenset({"", "na", "n/a", "#n/a", "nan", "null"})
_UNKNOWNS = frozenset({"unknown", "?"})
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?(e[+-]?\d+)?")
_SPREADSHEET_ERROR = re.compile(r"#(ref!|value!|div/0!|name\?|num!|null!)")
_MAX_WARNINGS = 20
_WRITTEN_LIST = re.compile(r"\[(.*)\]")


@dataclass
class LabelReader:
    """Collects a table's labels, one row at a time.

    `classes` are the names that the config declares. They fix the spelling of labels, and with `exclusive`
    each row must have one of them or none.
    """

    spec: Data
    classes: tuple[str, ...]
    exclusive: bool = False
    _rows: list[tuple[int, dict[str, int]]] = field(default_factory=list)
    """Each row's value for the labels that it does not mention, and for those that it does."""

    def __post_init__(self) -> None:
        self._spelling = {folded(name): name for name in self.classes}
        self._declared = frozenset(self._spelling)
        self._aliases = {folded(written): meant for written, meant in self.spec.aliases.items()}
        labels = self.spec.labels
        # A lone column that is named after a class holds that class's 0 and 1.
        lone_flag = isinstance(labels, str) and self._is_declared(labels)
        self._flag_columns = (labels,) if isinstance(labels, str) and lone_flag else labels
        self._names_column: Column = labels if isinstance(labels, str) else ("labels", "label")
        self._empty_cells = 0
        self._patterns: dict[object, tuple[int, dict[str, int]]] = {}
        # With one class, whose name is no number, a column of 0 and 1 can only be about that class.
        self._takes_flags = (
            isinstance(self.spec, Private)
            and len(self.classes) == 1
            and not self.spec.aliases
            and not _NUMBER.fullmatch(self.classes[0])
        )

    @property
    def columns(self) -> list[Column]:
        return list(self._flag_columns) if isinstance(self._flag_columns, tuple) else [self._names_column]

    def add(self, row: Row) -> None:
        if isinstance(self._flag_columns, tuple):
            rest, stated = UNKNOWN, self._read_flags(row, self._flag_columns)
        else:
            rest, stated = row.read(self._names_column, self._read_names)
        if self.exclusive:
            self._require_one_class(row, [name for name, value in stated.items() if value == POSITIVE])
        # Rows with the same labels share one entry, which keeps memory small.
        self._rows.append(self._patterns.setdefault((rest, *stated.items()), (rest, stated)))

    def names_seen(self) -> tuple[str, ...]:
        return tuple(sorted({name for _, stated in self._patterns.values() for name in stated}))

    def matrix(self, names: tuple[str, ...]) -> Labels:
        """[rows, names]."""
        column = {name: index for index, name in enumerate(names)}
        labels = np.empty((len(self._rows), len(names)), dtype=np.int8)
        for values, (rest, stated) in zip(labels, self._rows, strict=True):
            values[:] = rest
            for name in stated.keys() & column.keys():
                values[column[name]] = stated[name]
        return labels

    def warn_of_misspellings(self, names: tuple[str, ...]) -> None:
        """Tell the operator of a declared class that never occurs, and of a label that nearly is one."""
        for name, occurs in zip(names, (self.matrix(names) == POSITIVE).any(axis=0), strict=True):
            if not occurs:
                log.warning(
                    "%s: no row has the class %r; check its spelling, or add an alias", self.spec.path, name
                )
        doubts = (
            (seen, near) for seen in self.names_seen() if seen not in names and (near := _near(seen, names))
        )
        for seen, near in islice(doubts, _MAX_WARNINGS):
            log.warning(
                "%s: the label %r is not read as %r; add an alias if it is", self.spec.path, seen, near
            )
        if self._empty_cells:
            log.warning(
                "%s: an empty label cell is read as negative; set `blank` to negative or unknown",
                self.spec.path,
            )

    def _is_declared(self, written: str) -> bool:
        return folded(self._aliases.get(folded(written), written)) in self._declared

    def _name(self, written: str) -> str:
        meant = self._aliases.get(folded(written), written)
        return self._spelling.setdefault(folded(meant), meant)

    def _read_flags(self, row: Row, columns: tuple[str, ...]) -> dict[str, int]:
        stated: dict[str, int] = {}
        for column in columns:
            name, value = self._name(column), row.read(column, self._read_flag)
            # Aliases may join columns: one positive is enough, and a negative needs them all.
            stated[name] = max(value, stated.get(name, NEGATIVE), key=(NEGATIVE, UNKNOWN, POSITIVE).index)
        return stated

    def _read_flag(self, cell: object) -> int:
        written = folded(cell)
        if written not in _FLAGS and _NUMBER.fullmatch(written):
            written = text(number(written))
        if written in _BLANKS:
            return _MEANINGS[self.spec.blank or "unknown"]
        if written in _UNKNOWNS:
            return UNKNOWN
        if written == "-1":
            return _MEANINGS[self.spec.uncertain]
        if written not in _FLAGS:
            raise InputError(f"{text(cell)!r:.60} is not 0, 1, -1 or empty")
        return _FLAGS[written]

    def _read_names(self, cell: object) -> tuple[int, dict[str, int]]:
        written = "" if isinstance(cell, list) else folded(cell)
        if written in _UNKNOWNS and not self._is_declared(written):
            return UNKNOWN, {}
        if self._takes_flags and (written in _FLAGS or _NUMBER.fullmatch(written)):
            return UNKNOWN, {
                self.classes[0]: POSITIVE if self._is_declared(written) else self._read_flag(cell)
            }
        if isinstance(cell, dict) or _SPREADSHEET_ERROR.fullmatch(written):
            raise InputError(f"expected label names, not {cell!r:.60}")
        parts = [text(item) for item in cell] if isinstance(cell, list) else self._split(text(cell))
        names = [self._name(part) for part in parts if folded(part) not in _BLANKS or self._is_declared(part)]
        if names:
            return NEGATIVE, dict.fromkeys(names, POSITIVE)
        empty_list = isinstance(cell, str | list) and not any(parts) and not self.exclusive
        self._empty_cells += empty_list and cell != [] and not written and not self.spec.blank
        return _MEANINGS[self.spec.blank or ("negative" if empty_list else "unknown")], {}

    def _split(self, written: str) -> list[str]:
        if self._is_declared(written):
            return [written]
        if listed := _WRITTEN_LIST.fullmatch(written):
            return [text(part.strip(" '\"")) for part in re.split(r",|(?<=['\"])\s+(?=['\"])", listed[1])]
        # A comma may be part of a name, so it separates only where that brings out a declared class.
        loose = [text(part) for part in re.split(r"[|;,\n]", written)]
        strict = [text(part) for part in written.split("|")]
        return loose if sum(map(self._is_declared, loose)) > sum(map(self._is_declared, strict)) else strict

    def _require_one_class(self, row: Row, positives: list[str]) -> None:
        if len(positives) > 1:
            raise InputError(f"{row.location}: a multiclass row has one class, and this has {positives}")
        if positives and positives[0] not in self.classes:
            hint = suggest(positives[0], self.classes)
            raise InputError(f"{row.location}: {positives[0]!r} is not in private.classes; {hint}")


def _near(seen: str, names: tuple[str, ...]) -> str | None:
    """A class that the label nearly is, or holds beside an unknown separator or stray marks."""
    spellings = {folded(name): name for name in names}
    close = get_close_matches(folded(seen), spellings, n=1, cutoff=0.85)
    inside = (name for name in spellings if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", folded(seen)))
    return spellings.get(next(iter(close or inside), ""))

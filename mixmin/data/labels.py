"""From label cells to a matrix of positive, negative and unknown."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import islice
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from mixmin.config.data import Data, Private, Public
from mixmin.config.presets import preset_classes
from mixmin.data.cells import folded, number, text
from mixmin.data.sources import MAX_SOURCES
from mixmin.data.tables.row import Column, Row
from mixmin.data.tables.values import MISSING_WORDS
from mixmin.errors import InputError, suggest

log = logging.getLogger("mixmin")

POSITIVE, NEGATIVE, UNKNOWN = 1, 0, -1
Labels = NDArray[Any]
"""[records, labels]: the three values above as int8, or for regression numbers with NaN for unknown."""

_MEANINGS = {"positive": POSITIVE, "negative": NEGATIVE, "unknown": UNKNOWN}
_FLAGS = dict.fromkeys(("1", "true", "yes", "y", "t", "positive", "checked"), POSITIVE) | dict.fromkeys(
    ("0", "false", "no", "n", "f", "negative", "unchecked"), NEGATIVE
)
_BLANKS = MISSING_WORDS | {"undefined", "missing"}
# Python writes the first for a missing value, and people write any of them for "no finding".
_BLANK_OR_NOTHING = frozenset({"none", "nil", "-", "--", "\N{EN DASH}", "\N{EM DASH}"})
_UNKNOWN = re.compile(
    r"\?+|unk|[<\[(]?unknown[>\])]?|un(certain|clear|sure|labell?ed|specified|determined|available|read)"
    r"|indeterminate|pending|tbd|todo|no (data|label|report)|\.[a-z]"
    r"|not (known|available|applicable|assessed|evaluated|labell?ed|read|recorded|reported|specified|stated)"
)
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?(e[+-]?\d+)?")
_SPREADSHEET_ERROR = re.compile(r"#(ref!|value!|div/0!|name\?|num!|null!)")
_NEGATION = r"(?:not?|non|never|without|un|ab|in|a)[ -]?"
_MAX_NAMED = 20
_MAX_COMPARED = 1000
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
    like_private: bool = False
    """Whether a public set's 0 and 1 are read as the private data's are, and not as the names of labels."""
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
        self._first_missing, self._has_empty = "", False
        self._ambiguous: set[str] = set()
        coded = any(name in _FLAGS or _is_code(name) for name in (*self._declared, *self._aliases))
        # Without declared classes, a public set's numbers are the names of its labels.
        self._refuses_codes = isinstance(self.spec, Private | Public) and self.spec.classes and not coded
        self._patterns: dict[object, tuple[int, dict[str, int]]] = {}
        # With one class, whose name is no number, a column of 0 and 1 can only be about that class.
        self._takes_flags = (
            ((isinstance(self.spec, Private) and not self.spec.aliases) or (self.like_private and not coded))
            and len(self.classes) == 1
            and not _NUMBER.fullmatch(self.classes[0])
        )
        # Beside the class `negative` or `no`, the cell `positive` or `yes` is another class.
        self._flag_words = () if NEGATIVE in map(_FLAGS.get, self._declared) else _FLAGS

    @property
    def columns(self) -> list[Column]:
        return list(self._flag_columns) if isinstance(self._flag_columns, tuple) else [self._names_column]

    def add(self, row: Row) -> None:
        if isinstance(self._flag_columns, tuple):
            rest, stated = UNKNOWN, self._read_flags(row, self._flag_columns)
        else:
            rest, stated = row.read(self._names_column, self._read_names)
        if not (
            self._first_missing or self.spec.blank or self.exclusive or isinstance(self.spec.labels, tuple)
        ):
            self._first_missing = row.location if row.read(self._names_column, self._is_missing) else ""
        if self.exclusive:
            self._require_one_class(row, [name for name, value in stated.items() if value == POSITIVE])
        # Rows with the same labels share one entry, which keeps memory small.
        self._rows.append(self._patterns.setdefault((rest, *stated.items()), (rest, stated)))

    def names_seen(self) -> tuple[str, ...]:
        names = self._names()
        if len(names) > MAX_SOURCES and isinstance(self.spec, Public) and self.spec.split_by:
            raise InputError(
                f"{self.spec.path} has {len(names):,} different labels, and there may be no more than "
                f"{MAX_SOURCES:,} sources; check `labels`, or choose some with `classes`"
            )
        return tuple(names)

    def matrix(self, names: tuple[str, ...]) -> Labels:
        """[rows, names]."""
        column = {name: index for index, name in enumerate(names)}
        labels = np.empty((len(self._rows), len(names)), dtype=np.int8)
        for values, (rest, stated) in zip(labels, self._rows, strict=True):
            values[:] = rest
            for name in stated.keys() & column.keys():
                values[column[name]] = stated[name]
        return labels

    def doubts(self, declared: tuple[str, ...]) -> tuple[str, ...]:
        """What the config must settle before these labels are trained on. `declared` are the set's own."""
        found = list(islice(self._misspellings(declared), _MAX_NAMED)) if declared else []
        if self._first_missing:
            found.append(
                f"{self._first_missing}: the label is missing, which may mean that it is not known or that "
                "nothing was found; beside `labels`, set `blank: unknown` to mask such labels, or "
                "`blank: negative`"
            )
        elif declared:
            self._warn_of_readings()
        return tuple(found)

    def _warn_of_readings(self) -> None:
        path = self.spec.path
        if self._has_empty:
            log.warning(
                "%s: an empty label cell is read as negative; set `blank` to negative or unknown", path
            )
        for cell in sorted(self._ambiguous)[:_MAX_NAMED]:
            log.warning(
                "%s: the label %r is read as unknown; if it means no finding, add `aliases: {%r: Normal}`",
                *(path, cell, cell),
            )

    def _misspellings(self, declared: tuple[str, ...]) -> Iterator[str]:
        """A class under another spelling is read as negative. An alias to itself confirms a name."""
        path, seen = self.spec.path, self._names()
        published = set(map(folded, preset_classes(str(self.spec.preset), str(path))))
        spellings = {folded(name): name for name in declared}
        others = [name for name in seen if folded(name) not in spellings]
        patterns = self._patterns.values()
        occurring = {name for _, stated in patterns for name, value in stated.items() if value == POSITIVE}
        are_flags = isinstance(self._flag_columns, tuple)
        for name in (name for name in declared if name not in occurring):
            is_meant = folded(name) in published or folded(self._aliases.get(folded(name))) == folded(name)
            # Where every label is a class, none can be this one's other name, and the class is only rare.
            if is_meant or name in seen or not (others or are_flags):
                log.warning("%s: no row has the class %r", path, name)
            else:
                yield (
                    f"{path}: no row has the class {name!r} ({suggest(name, others or seen)}); if a label "
                    f"means it, add `aliases: {{LABEL: {name!r}}}`, and if none does, "
                    f"`aliases: {{{name!r}: {name!r}}}`"
                )
        said = published | self._declared | set(map(folded, self._aliases.values()))
        for label in () if are_flags else islice(others, _MAX_COMPARED):
            if folded(label) not in said and (near := _near(label, spellings)):
                yield (
                    f"{path}: the label {label!r} is not read as {near!r}; if it is that class, add "
                    f"`aliases: {{{label!r}: {near!r}}}`, and if it is not, "
                    f"`aliases: {{{label!r}: {label!r}}}`"
                )

    def _is_missing(self, cell: object) -> bool:
        """Formats write it differently, and pandas turns an empty cell into NaN, so all count alike."""
        if len(self.classes) > 1 and _is_empty(cell):
            return False  # Among several classes it is a list of no names.
        written = None if isinstance(cell, list) else folded(cell)
        is_named = written in self._declared or written in self._aliases
        return not is_named and (written in _BLANKS or written in _BLANK_OR_NOTHING)

    def _names(self) -> list[str]:
        return sorted({name for _, stated in self._patterns.values() for name in stated})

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
        if written in _BLANKS or written == "none":
            return _MEANINGS[self.spec.blank or "unknown"]
        if _UNKNOWN.fullmatch(written):
            return UNKNOWN
        if written == "-1":
            return _MEANINGS[self.spec.uncertain]
        if written not in _FLAGS:
            raise InputError(f"{text(cell)!r:.60} is not 0, 1, -1 or empty")
        return _FLAGS[written]

    def _read_names(self, cell: object) -> tuple[int, dict[str, int]]:
        written = "" if isinstance(cell, list) else folded(cell)
        if self._takes_flags and (written in self._flag_words or _NUMBER.fullmatch(written)):
            return UNKNOWN, {
                self.classes[0]: POSITIVE if self._is_declared(written) else self._read_flag(cell)
            }
        if isinstance(cell, dict) or _SPREADSHEET_ERROR.fullmatch(written):
            raise InputError(f"expected label names, not {cell!r:.60}")
        parts = [text(item) for item in cell] if isinstance(cell, list) else self._split(text(cell))
        meanings = [self._meaning(part) for part in parts]
        stated = {
            self._name(part): POSITIVE for part, kind in zip(parts, meanings, strict=True) if kind == "name"
        }
        doubted = [part[:-1] for part in parts if part.endswith("?") and self._is_declared(part[:-1])]
        stated = dict.fromkeys(map(self._name, doubted), UNKNOWN) | stated
        if "unknown" in meanings:
            return UNKNOWN, stated
        if stated:
            return NEGATIVE, stated
        is_empty = cell == [] or (isinstance(cell, str) and not any(parts))
        is_empty &= not self.exclusive
        self._has_empty |= is_empty and _is_empty(cell) and not self.spec.blank
        return _MEANINGS[self.spec.blank or ("negative" if is_empty else "unknown")], {}

    def _meaning(self, part: str) -> Literal["name", "blank", "unknown"]:
        """Any other name makes the classes negative, so what only looks like a name must not pass for one."""
        written = folded(part)
        if self._is_declared(part) or written in self._aliases:
            return "name"
        if written in _BLANKS:
            return "blank"
        if _UNKNOWN.fullmatch(written):
            return "unknown"
        if written in _BLANK_OR_NOTHING and self.spec.blank:
            return "blank"
        if written in _BLANK_OR_NOTHING or (written.startswith("-") and _is_code(written)):
            self._ambiguous.add(part)
            return "unknown"
        if self._refuses_codes and _is_code(written) and not self.exclusive:
            raise InputError(
                f"{part!r:.60} is a code, and the classes are names; say what it means with `aliases`, as in "
                f"{{{part}: {self.classes[0]}}}"
            )
        return "name"

    def _split(self, written: str) -> list[str]:
        if self._is_declared(written) or folded(written) in _BLANKS or _UNKNOWN.fullmatch(folded(written)):
            return [written]
        if listed := _WRITTEN_LIST.fullmatch(written):
            return [text(part.strip(" '\"")) for part in re.split(r",|(?<=['\"])\s+(?=['\"])", listed[1])]
        # A comma or a slash may be part of a name, so it separates only where that brings out a class.
        loose = [text(part) for part in re.split(r"[|;,\n]", written)]
        strict = [text(part) for part in written.split("|")]
        parts = loose if self._count_known(loose) > self._count_known(strict) else strict
        return [piece for part in parts for piece in self._split_at_slashes(part)]

    def _split_at_slashes(self, part: str) -> list[str]:
        pieces = [text(piece) for piece in re.split(r"[/+&]", part)]
        is_whole = self._is_declared(part) or folded(part) in self._aliases or not all(pieces)
        return [part] if is_whole or not any(map(self._is_declared, pieces)) else pieces

    def _count_known(self, parts: list[str]) -> int:
        pieces = (piece for part in parts for piece in self._split_at_slashes(part))
        return sum(map(self._is_declared, pieces))

    def _require_one_class(self, row: Row, positives: list[str]) -> None:
        if len(positives) > 1:
            raise InputError(f"{row.location}: a multiclass row has one class, and this has {positives}")
        if positives and positives[0] not in self.classes:
            hint = suggest(positives[0], self.classes)
            raise InputError(f"{row.location}: {positives[0]!r} is not in private.classes; {hint}")


def _is_empty(cell: object) -> bool:
    return isinstance(cell, str) and not text(cell)


def _is_code(written: str) -> bool:
    return written in ("true", "false", "yes", "positive") or _NUMBER.fullmatch(written) is not None


def _are_contrasted(first: str, second: str) -> bool:
    """As `normal` and `abnormal` are, or `stage 1` and `stage 2`."""
    short, long = sorted((first, second), key=len)
    if long.endswith(short) and re.fullmatch(_NEGATION, long.removesuffix(short)):
        return True
    numbers = [[run.lstrip("0") for run in re.findall(r"\d+", name)] for name in (first, second)]
    return all(numbers) and numbers[0] != numbers[1]


def _near(seen: str, spellings: dict[str, str]) -> str | None:
    """A class that the label nearly is, or holds beside an unknown separator or stray marks."""
    label = folded(seen)
    spellings = {name: own for name, own in spellings.items() if not _are_contrasted(label, name)}
    close = get_close_matches(label, spellings, n=1, cutoff=0.85)
    inside = (
        name for name in spellings if name in label and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", label)
    )
    return spellings.get(next(iter(close or inside), ""))

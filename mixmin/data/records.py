"""Records, and the units that they belong to."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from mixmin.data.disk_array import Indices
from mixmin.data.labels import Labels
from mixmin.storage import digest

CODES = "codes among the inputs"
"""The attribute with a table's categories that `contents` does not tell from numbers, as 0340 from 340."""

BESIDE = "input "
"""Before a column's name, the attribute of an input beside the one in the store."""

Store = TypeVar("Store")
Strings = NDArray[np.object_]


@dataclass(frozen=True)
class Records(Generic[Store]):
    """Some rows of a store of inputs. Every array here has one entry a record."""

    store: Store
    rows: Indices
    contents: Strings
    """A hash of each input, as its file or cell holds it."""
    ids: Strings | None
    """Each record's unit id, or None where each record is its own unit."""
    labels: Labels
    label_names: tuple[str, ...] = ()
    attributes: dict[str, Strings] = field(default_factory=dict)
    """Other columns that were asked for, as text."""
    unjoined: tuple[Records[Store], Indices] | None = None
    """Where rows were joined: the rows as the table has them, and for each the row that now stands for it."""
    passed_over: frozenset[str] = frozenset()
    """The withdrawn units whose rows the reader met, and did not read."""
    doubts: tuple[str, ...] = ()
    """What could be read in two ways, each with its mend. Any of these stops a new charge."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def split_ids(self) -> Strings:
        """What assigns a record to a partition: its unit id, or else its input, and never its row number."""
        return self.contents if self.ids is None else self.ids

    def units(self) -> tuple[list[str], Indices]:
        """The distinct units, and for each record the index of its unit."""
        return self._units

    @cached_property
    def _units(self) -> tuple[list[str], Indices]:
        ids = self.ids
        if ids is None:
            # Equal inputs share a partition, but each record is sampled and clipped by itself.
            copies: Counter[str] = Counter()
            ids = np.empty(len(self), dtype=object)
            for index, content in enumerate(self.contents):
                copies[content] += 1
                ids[index] = f"{content}/{copies[content]}"
        places = {unit: at for at, unit in enumerate(sorted(set(ids)))}
        return [*places], np.fromiter(map(places.__getitem__, ids), np.int64, len(ids))

    def select(self, chosen: NDArray[np.bool_ | np.integer]) -> Self:
        return replace(
            self,
            rows=self.rows[chosen],
            contents=self.contents[chosen],
            ids=None if self.ids is None else self.ids[chosen],
            labels=self.labels[chosen],
            attributes={name: values[chosen] for name, values in self.attributes.items()},
        )

    def doubting(self, *doubts: str) -> Self:
        return replace(self, doubts=tuple(dict.fromkeys((*self.doubts, *doubts))))

    def digest(self, *, ordered: bool = True) -> str:
        """Changes with any input, label or id of the table, and not with where the files lie."""
        if self.unjoined:
            table, joined_into = self.unjoined
            return table.select(np.isin(joined_into, self.rows)).digest(ordered=ordered)
        contents, ids = self.contents.tolist(), self.split_ids.tolist()
        for name in sorted(name for name in self.attributes if name.startswith(BESIDE)):
            contents = [f"{one}/{cell}" for one, cell in zip(contents, self.attributes[name], strict=True)]
        if ordered:
            return digest(contents, ids, self.label_names, self.labels.tobytes())
        labels = (row.tobytes().hex() for row in self.labels)
        return digest(sorted(zip(contents, ids, labels, strict=True)), self.label_names)

    def digest_of_codes(self) -> str:
        """Of what `digest` misses, in any order of the rows."""
        codes = self.attributes.get(CODES, string_array([]))
        rows = np.flatnonzero(codes)
        labels = (row.tobytes().hex() for row in self.labels[rows])
        return digest(
            sorted(zip(self.contents[rows], self.split_ids[rows], codes[rows], labels, strict=True))
        )


def string_array(values: list[str]) -> Strings:
    return np.array(values, dtype=object)

"""Labels that are numbers."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mixmin.data.labels import LabelReader, Labels
from mixmin.data.tables.row import Column, Row
from mixmin.data.tables.values import read_number
from mixmin.errors import InputError


def number_in(cell: object, decimal: str) -> float:
    try:
        return read_number(cell, decimal)
    except ValueError as error:
        raise InputError(str(error)) from None


@dataclass
class NumberReader(LabelReader):
    """Collects one number a row, which is NaN where it is unknown. `classes` holds its one name."""

    _numbers: list[float] = field(default_factory=list)

    @property
    def columns(self) -> list[Column]:
        return [self._names_column]

    def add(self, row: Row) -> None:
        self._numbers.append(row.read(self._names_column, partial(number_in, decimal=self.spec.decimal)))

    def names_seen(self) -> tuple[str, ...]:
        return self.classes

    def matrix(self, names: tuple[str, ...]) -> Labels:
        return np.array(self._numbers, dtype=np.float64)[:, None]

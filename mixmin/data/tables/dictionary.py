"""What the config and a codebook declare of the inputs. Both are taken as public."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from mixmin.config.data import Data, Private, TableColumn
from mixmin.data.cells import folded, text
from mixmin.data.numbers import number_in
from mixmin.data.tables.readers import Formats, read_rows
from mixmin.data.tables.row import Column, Row
from mixmin.data.tables.values import SUMMARIES, as_number, plain
from mixmin.errors import InputError

# A plain table's headers, REDCap's in a download, and REDCap's from its API.
_NAME = ("name", "column", "variable", "Variable / Field Name", "field_name")
_KIND = ("kind", "type", "Field Type")
_CHOICES = ("categories", "Choices, Calculations, OR Slider Labels", "select_choices_or_calculations")
_FORMAT = ("Text Validation Type OR Show Slider Number", "text_validation_type_or_show_slider_number")
_ENDS = ("min", "Text Validation Min"), ("max", "Text Validation Max")
_CODED, _FLAGS = ("radio", "dropdown", "checkbox"), ("yesno", "truefalse")
_NUMBERS, _CATEGORIES = ("number", "integer", "calc", "slider", "date", "time"), ("category", "categorical")


def declared_columns(spec: Private, cache: Path) -> dict[str, TableColumn]:
    """By the names of a model's inputs. The config comes before the codebook."""
    book = dict(_entries(spec.dictionary, cache)) if spec.dictionary else {}
    if spec.dictionary and book.keys().isdisjoint(map(plain, spec.columns)):
        raise InputError(f"private.dictionary: {spec.dictionary} describes none of private.columns")
    declared = {name: own or book.get(plain(name), TableColumn()) for name, own in spec.columns.items()}
    if not spec.series:
        return declared
    constant, found = set(map(plain, spec.series.constant)), dict[str, TableColumn]()
    for name, own in declared.items():
        has_one = plain(name) in constant or own.categories or own.kind == "category"
        found |= {name: own} if has_one else {f"{name} ({summary})": own for summary in SUMMARIES}
    return found


def _entries(path: Path, cache: Path) -> Iterator[tuple[str, TableColumn]]:
    for row in read_rows(Data(path=str(path)), [_NAME], cache, Formats()):
        name, kind = row.read(_NAME, text), folded(_cell(row, _KIND))
        choices = [one.strip() for one in _cell(row, _CHOICES).split("|") if one.strip()]
        # REDCap's are a code and its label, and its raw export has the codes.
        choices = [one.partition(",")[0].strip() for one in choices] if kind in _CODED else choices
        low, high = (_end(row, end) for end in _ENDS)
        try:
            if kind == "checkbox":
                boxes = (f"{name}___{code.replace('-', '_').replace('.', '_')}" for code in choices)
                yield from ((plain(box), TableColumn(categories=("0", "1"))) for box in boxes)
            elif kind in _FLAGS or (choices and kind not in _NUMBERS):
                yield plain(name), TableColumn(categories=("0", "1") if kind in _FLAGS else tuple(choices))
            elif kind == "slider":
                yield (
                    plain(name),
                    TableColumn(range=(0 if math.isnan(low) else low, 100 if math.isnan(high) else high)),
                )
            elif not math.isnan(low + high):
                yield plain(name), TableColumn(range=(low, high))
            elif kind in _CATEGORIES:
                yield plain(name), TableColumn(kind="category")
            else:
                is_number = (kind.startswith(_NUMBERS)) or folded(_cell(row, _FORMAT)).startswith(_NUMBERS)
                yield plain(name), TableColumn(kind="number" if is_number else None)
        except ValidationError as error:
            raise InputError(f"{row.location}: {name}: {error.errors()[0]['msg']}") from None


def _cell(row: Row, column: Column) -> str:
    return row.read(column, text) if row.has(column) else ""


def _end(row: Row, column: Column) -> float:
    """REDCap also allows `today`, and the name of another field."""
    if not (written := _cell(row, column)) or (
        isinstance(as_number(written), str) and not written[0].isdigit()
    ):
        return math.nan
    return row.read(column, lambda cell: number_in(cell, "."))

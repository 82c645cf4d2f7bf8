"""Records whose inputs are arrays of one shape, as the user has made them."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mixmin.config.data import Data
from mixmin.data import cells
from mixmin.data.disk_array import DiskArray
from mixmin.data.labels import LabelReader
from mixmin.data.records import Records, string_array
from mixmin.data.tables.readers import TABLE_READERS, Formats, read_rows
from mixmin.data.tables.row import Column, Row
from mixmin.data.units import person_doubts
from mixmin.errors import InputError, explained
from mixmin.storage import cached, digest

LOCATION = "location"
"""The attribute that records without labels get: their file and row."""
_INPUT = ("x", "inputs", "input", "array")

Values = NDArray[np.float32]


def first_shape(spec: Data, cache: Path) -> tuple[int, ...]:
    """All records must have it, so it is taken as public, as a table's header is."""
    return next(_arrays(spec, [], cache))[1].shape


def read_arrays(
    spec: Data, shape: tuple[int, ...], cache: Path, *, labels: LabelReader | None, keep: Sequence[str] = ()
) -> Records[DiskArray]:
    columns = [*([spec.unit] if spec.unit else []), *(labels.columns if labels else []), *keep]
    contents, ids, doubts = [], [], tuple[str, ...]()
    attributes: dict[str, list[str]] = {name: [] for name in (*keep, *([] if labels else [LOCATION]))}
    for row, values in _arrays(spec, columns, cache):
        if values.shape != shape:
            raise InputError(
                f"{row.location}: its array has the shape {values.shape}, and the model takes {shape}"
            )
        contents.append(_content(values))
        doubts = doubts or person_doubts(spec, row)
        ids += [row.read(spec.unit, cells.unit_id)] if spec.unit else []
        if labels:
            labels.add(row)
        for name, own in attributes.items():
            own.append(row.read(name, cells.text) if name in keep else row.location)

    def blocks() -> Iterator[Values]:
        for content, (_, values) in zip(
            contents, islice(_arrays(spec, columns, cache), len(contents)), strict=True
        ):
            if _content(values) != content:
                raise InputError(f"{spec.path} changed while it was being read")
            yield values[None]

    folder = cached(
        cache / "arrays" / digest(shape, contents), lambda partial: DiskArray.write(partial, blocks())
    )
    declared = getattr(spec, "classes", ())
    names = (declared or labels.names_seen()) if labels else ()
    return Records(
        store=DiskArray(folder),
        rows=np.arange(len(contents)),
        contents=string_array(contents),
        ids=string_array(ids) if spec.unit else None,
        labels=labels.matrix(names) if labels else np.empty((len(contents), 0), dtype=np.int8),
        label_names=names,
        attributes={name: string_array(own) for name, own in attributes.items()},
        doubts=(*doubts, *(labels.doubts(declared) if labels else ())),
    )


def _arrays(spec: Data, columns: Sequence[Column], cache: Path) -> Iterator[tuple[Row, Values]]:
    formats = Formats(
        "arrays", tables=TABLE_READERS | dict.fromkeys((".npz", ".npy"), _read_numpy), listed_in_tables=True
    )
    column, where, is_empty = spec.input or _INPUT, cells.folded_filter(spec.where), True
    for row in read_rows(spec, [column, *columns, *spec.where], cache, formats):
        if row.matches(where):
            is_empty = False
            yield row, row.read(column, partial(_values, spec.image_root or row.folder))
    if is_empty:
        raise InputError(f"{spec.path} has no rows" + (f" where {spec.where}" if spec.where else ""))


def _read_numpy(path: Path, spec: Data, columns: Sequence[Column]) -> Iterator[Row]:
    """Each array of an .npz is a column. An .npy holds the inputs alone."""
    with explained(f"cannot read {path} as numpy's arrays, without pickles"):
        loaded = np.load(path, mmap_mode="r")
        arrays = {spec.input or _INPUT[0]: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    sizes = {name: len(own) for name, own in arrays.items() if own.ndim}
    if len(set(sizes.values())) != 1:
        raise InputError(f"{path}: its arrays must have one entry for each record, and they have {sizes}")
    for at in range(max(sizes.values())):
        row = {name: own.item() if not (own := arrays[name][at]).ndim else own for name in sizes}
        yield Row(row, f"{path}, row {at + 1}", path.parent)


def _values(folder: Path, cell: object) -> Values:
    with explained("it is no array of numbers, and no .npy file of one"):
        if isinstance(cell, str | bytes):
            cell = np.load(folder / cell.strip() if isinstance(cell, str) else io.BytesIO(cell))
        values = np.ascontiguousarray(cell, dtype=np.float32) + np.float32(0)
    if not np.isfinite(values).all():
        raise InputError(
            "its array has a gap or an infinite value; fill it, and add a channel that marks gaps"
        )
    return values


def _content(values: Values) -> str:
    return hashlib.sha256(values.data).hexdigest()[:32]

"""Tables with several rows for one image: a row for each finding, box or reader."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from mixmin.config.data import Data, Private
from mixmin.data.disk_array import Indices
from mixmin.data.labels import POSITIVE, UNKNOWN
from mixmin.data.records import Records, Store

log = logging.getLogger("mixmin")


def join_repeats(
    records: Records[Store], images: Sequence[Hashable], spec: Data, *, embedded: bool, exclusive: bool
) -> Records[Store]:
    """One record for the rows of a unit that have the same image, and agree in the columns that were kept.

    Guarantee: rows of different units are never joined, so no unit changes another's records. Without `unit`
    each private row is a unit.
    """
    exclusive |= records.labels.dtype.kind == "f"  # A row has one number, as it has one class.
    # Embedded images of a public set are more often equal by accident.
    may_join = spec.unit or not (isinstance(spec, Private) or embedded)
    first = _first_equal(images, records.split_ids, *records.attributes.values())
    if may_join and exclusive:
        first = _first_equal(first, [row.tobytes() for row in records.labels])
    elif not may_join:
        # A row of 0/1 columns states every label, so rows that differ there are only two opinions.
        if exclusive or isinstance(spec.labels, tuple) or (records.labels == records.labels[first]).all():
            return records
        fault = (
            f"{spec.path}: rows with the same image have different labels, and each is read as negative for "
            "those of the others; set `unit`, and the rows of a unit are joined"
        )
        if not embedded:
            return records.doubting(f"{fault}. The column of file names makes each image a unit")
        # Equal pixels may be an accident, as they are among thumbnails.
        log.warning("%s", fault)
        return records
    repeats = first != np.arange(len(records))
    if not repeats.any():
        return records
    # One positive is enough, and a negative needs them all.
    labels = records.labels.copy()
    for value in (UNKNOWN, POSITIVE):
        rows, columns = np.nonzero(records.labels == value)
        labels[first[rows], columns] = value
    return replace(records, labels=labels, unjoined=(records, records.rows[first])).select(~repeats)


def _first_equal(*columns: Sequence[Hashable] | np.ndarray) -> Indices:
    """For each row, the first row that equals it."""
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(row, at) for at, row in enumerate(zip(*columns, strict=True))])

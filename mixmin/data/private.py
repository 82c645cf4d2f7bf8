"""The private records, with a fixed test set held apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

import numpy as np

from mixmin.config.data import Private
from mixmin.data.cells import folded, folded_filter
from mixmin.data.records import Records, Store
from mixmin.data.units import lookalike_doubts
from mixmin.data.withdrawn import require_withdrawals_found, withdrawn_ids, without
from mixmin.errors import InputError


@dataclass(frozen=True)
class PrivateData(Generic[Store]):
    records: Records[Store]
    """What the keyed hash divides into partitions."""
    fixed_test: Records[Store] | None = None
    with_charged: Records[Store] | None = None
    """In an update, all that it was given."""


def read_private(
    spec: Private, read: Callable[[Private, Sequence[str]], Records[Store]]
) -> PrivateData[Store]:
    """`read` takes a description of the data, and the further columns to keep."""
    test_rows = spec.test.where if spec.test else {}
    withdrawn = withdrawn_ids(spec)
    records = read(spec, list(test_rows))
    test_path = spec.test.path if spec.test else None
    test = read(spec.model_copy(update={"path": test_path}), []) if test_path else None
    parts = [part for part in (records, test) if part is not None]
    require_withdrawals_found(spec, withdrawn, parts)
    records = records.doubting(*parts[-1].doubts)
    if spec.unit:
        ids = (unit for part in parts for unit in (*part.split_ids, *sorted(part.passed_over)))
        origin = " and ".join(filter(None, (spec.path, test_path)))
        records = records.doubting(*lookalike_doubts(ids, origin, withdrawn))
    records, test = without(withdrawn, records), None if test is None else without(withdrawn, test)
    if spec.test is None:
        return PrivateData(records)

    if test is None:
        in_test = np.ones(len(records), dtype=np.bool_)
        for column, values in folded_filter(test_rows).items():
            in_test &= [folded(value) in values for value in records.attributes[column]]
        if not in_test.any() or in_test.all():
            raise InputError(f"private.test.where: {'every' if in_test.any() else 'no'} row has {test_rows}")
        records, test = records.select(~in_test), records.select(in_test)
    if shared := sorted(set(records.split_ids) & set(test.split_ids)):
        which = (
            f"the units {', '.join(map(repr, shared[:3]))}" if spec.unit else "records with the same input"
        )
        raise InputError(
            f"private.test: {which}{', ...' if len(shared) > 3 else ''} are in both the test set and the "
            "training data; a test set must share no unit with it"
        )
    return PrivateData(records, test)

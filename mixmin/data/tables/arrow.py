"""Parquet files, Hub data sets and data sets saved by `datasets`, whose class numbers become class names."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from mixmin.config.data import Data, Private
from mixmin.data.tables.row import Column, Row, require_distinct_columns
from mixmin.errors import InputError

_ROWS_AT_ONCE = 64


def read_parquet(path: Path, spec: Data, columns: Sequence[Column]) -> Iterator[Row]:
    try:
        # Without a buffer size a whole row group is read at once, and one group may be the whole file.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            yield from rows_of_batches(batches, file.schema_arrow, str(path), path.parent)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from error


def read_dataset(spec: Data, cache: Path, *, stream: bool) -> Iterator[Row]:
    """A Hub id, or a folder from `save_to_disk`. Unless it is streamed, it is unpacked under `cache`.

    A private set is always streamed, since a download would stay in the Hub client's own cache.
    """
    import datasets

    try:
        if Path(spec.path).is_dir():
            dataset = datasets.load_from_disk(spec.path)
            dataset = dataset[spec.hub_split] if isinstance(dataset, dict) else dataset
        else:
            dataset = datasets.load_dataset(
                spec.path,
                spec.hub_config,
                split=spec.hub_split,
                revision=spec.hub_revision,
                cache_dir=str(cache / "hub"),
                streaming=stream or isinstance(spec, Private),
            )
            if isinstance(spec, Private) and dataset.info.builder_name in ("csv", "json"):
                raise InputError(
                    f"{spec.path}: `datasets` guesses the types of its columns, so one row could change how "
                    "the others are read; download its files, and give their path"
                )
        schema = dataset.features.arrow_schema if dataset.features else pyarrow.schema([])
        batches = dataset.with_format("arrow").iter(_ROWS_AT_ONCE)
        if not stream and isinstance(dataset, datasets.IterableDataset):
            # The images of a streamed folder are only addresses.
            batches = map(datasets.table.embed_table_storage, batches)
        yield from rows_of_batches(batches, schema, spec.path, Path(spec.path))
    except InputError:
        raise
    except Exception as error:  # The Hub's client has no one base class for its failures.
        raise InputError(
            f"{spec.path} is no file here, and it cannot be loaded as a data set: {error}. Data sets that "
            "need a loading script are not supported; Parquet, CSV, JSON Lines and image folders are"
        ) from error


def rows_of_batches(batches: Iterable[Any], schema: Any, origin: str, folder: Path) -> Iterator[Row]:
    require_distinct_columns(schema.names, origin)
    class_names = _class_names(schema)
    records = (cells for batch in batches for cells in batch.to_pylist())
    for number, cells in enumerate(records, start=1):
        named = {column: _named(cells[column], names) for column, names in class_names.items()}
        yield Row(cells | named, f"{origin}, row {number}", folder)


def _class_names(schema: Any) -> dict[str, list[str]]:
    """The names of each `ClassLabel` column, or list of them, from the metadata that `datasets` writes."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
    found = {}
    for column, feature in (features or {}).items():
        inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if column in schema.names and isinstance(inner, dict) and inner.get("_type") == "ClassLabel":
            found[column] = inner["names"]
    return found


def _named(cell: object, names: list[str]) -> object:
    if isinstance(cell, list):
        return [_named(item, names) for item in cell]
    if cell == -1:
        return None
    return names[cell] if isinstance(cell, int) and 0 <= cell < len(names) else cell

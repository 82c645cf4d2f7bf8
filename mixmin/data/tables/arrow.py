"""Parquet files, Hub data sets and data sets saved by `datasets`, whose class numbers become class names."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path

import pyarrow
import pyarrow.parquet

from mixmin.config.data import Data, Private
from mixmin.data.tables.row import Column, Row, Unread
from mixmin.errors import InputError

_ROWS_AT_ONCE = 64


def read_parquet(path: Path, spec: Data, columns: Sequence[Column]) -> Iterator[Row]:
    try:
        # Without a buffer size a whole row group is read at once, and one group may be the whole file.
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        schema = file.schema_arrow
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from error
    fetchers = _fetchers(schema, schema.names, lambda name: _ParquetColumn(file, name).__getitem__)
    for index in range(file.metadata.num_rows):
        yield _row(fetchers, index, f"{path}, row {index + 1}", path.parent)


class _ParquetColumn:
    """Reads one column of the file, as far as it is asked for."""

    def __init__(self, file: pyarrow.parquet.ParquetFile, name: str) -> None:
        self._file, self._name = file, name
        self._start, self._values = 0, pyarrow.array([])
        self._batches: Iterator[pyarrow.RecordBatch] | None = None

    def __getitem__(self, index: int) -> pyarrow.Scalar:
        if self._batches is None or index < self._start:
            self._start, self._values = 0, pyarrow.array([])
            self._batches = self._file.iter_batches(_ROWS_AT_ONCE, columns=[self._name], use_threads=False)
        while index >= self._start + len(self._values):
            self._start += len(self._values)
            self._values = next(self._batches).column(self._name)
        return self._values[index - self._start]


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


def rows_of_batches(
    batches: Iterable[pyarrow.Table], schema: pyarrow.Schema, origin: str, folder: Path
) -> Iterator[Row]:
    numbers = count(1)
    for batch in batches:
        fetchers = _fetchers(schema, batch.schema.names, partial(_column_of, batch))
        for index in range(len(batch)):
            yield _row(fetchers, index, f"{origin}, row {next(numbers)}", folder)


def _column_of(batch: pyarrow.Table, name: str) -> Callable[[int], pyarrow.Scalar]:
    return lambda index: batch.column(name)[index]


def _row(fetchers: Mapping[str, Callable[[int], object]], index: int, location: str, folder: Path) -> Row:
    return Row({name: Unread(fetch, index) for name, fetch in fetchers.items()}, location, folder)


def _fetchers(
    schema: pyarrow.Schema, header: list[str], column: Callable[[str], Callable[[int], pyarrow.Scalar]]
) -> dict[str, Callable[[int], object]]:
    """For each column, a function from a row's index to its cell."""
    class_names, counts = class_names_of(schema), Counter(header)

    def fetch(name: str, scalar_at: Callable[[int], pyarrow.Scalar], index: int) -> object:
        if counts[name] > 1:
            raise InputError(f"{counts[name]} columns have this name")
        try:
            cell = scalar_at(index).as_py()
        except Exception as error:  # Each of Arrow's types has its own ways to fail.
            raise InputError(f"it cannot be read ({error})") from error
        return named(cell, class_names[name]) if name in class_names else cell

    return {name: partial(fetch, name, column(name)) for name in counts}


def class_names_of(schema: pyarrow.Schema) -> dict[str, list[str]]:
    """The names of each `ClassLabel` column, or list of them, from the metadata that `datasets` writes."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
    found = {}
    for column, feature in (features or {}).items():
        inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(inner, dict) and inner.get("_type") == "ClassLabel":
            found[column] = inner["names"]
    return found


def named(cell: object, names: list[str]) -> object:
    if isinstance(cell, list):
        return [named(item, names) for item in cell]
    if cell == -1:
        return None
    return names[cell] if isinstance(cell, int) and 0 <= cell < len(names) else cell

"""Reading a table of images. They are decoded and resized once, into a cache on disk."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np

from mixmin.config.data import Data
from mixmin.data import cells
from mixmin.data.disk_array import DiskArray
from mixmin.data.images.decode import decode
from mixmin.data.images.files import ImageSource
from mixmin.data.images.preprocessing.pixels import Pixels, Shape
from mixmin.data.images.repeats import join_repeats
from mixmin.data.images.rows import ImageRows, described, split_doubts, unit_doubts
from mixmin.data.labels import LabelReader
from mixmin.data.records import Records, string_array
from mixmin.data.skipped import Skipped, Unreadable
from mixmin.data.tables.row import Row
from mixmin.errors import InputError
from mixmin.progress import track
from mixmin.storage import cached, digest, read_json, write_json

Images = Records[DiskArray]

MAX_FILE_BYTES = 2**31
_DECODED_AT_ONCE = 64
_BYTES_AT_ONCE = 2**27
_CACHE_FORMAT = 4


def read_images(
    spec: Data,
    shape: Shape,
    cache: Path,
    *,
    labels: LabelReader | None,
    label_names: tuple[str, ...] = (),
    keep: Sequence[str] = (),
) -> Images:
    """Read and check every row. Without `label_names`, the labels are those that occur.

    `keep` may name `file`: each image's path or, for an embedded one, its row.
    """
    skipped = Skipped(spec)
    columns = [*([spec.unit] if spec.unit else []), *(labels.columns if labels else []), *keep]
    rows = ImageRows(spec, columns, cache, skipped)
    ids, versions, embedded = [], [], False
    attributes: dict[str, list[str]] = {column: [] for column in keep}
    of_unit: tuple[str, ...] = ()
    of_split: tuple[str, ...] = ()
    for row, source in rows:
        of_unit = of_unit or unit_doubts(spec, row, source)
        versions.append(_version(source))
        embedded |= isinstance(source, bytes)
        if spec.unit:
            ids.append(row.read(spec.unit, cells.unit_id))
        if labels:
            labels.add(row)
            of_split = of_split or split_doubts(spec, row)
        for column, values in attributes.items():
            values.append(row.read(column, cells.text))
    if not versions:
        raise InputError(f"{spec.path} has no images" + (f" where {spec.where}" if spec.where else ""))
    names = label_names or (labels.names_seen() if labels else ())

    folder = cache / "images" / digest(_CACHE_FORMAT, shape, versions)
    cached(folder, lambda partial: _decode_all(partial, spec, rows, versions, shape))
    decoded = read_json(folder / "contents.json")
    if decoded["faults"]:
        for index, (row, source) in enumerate(rows):
            if fault := decoded["faults"].get(str(index)):
                skipped.add(f"{described(row, source)}: {fault}")
    skipped.report()
    if len(decoded["faults"]) == len(versions):
        raise InputError(f"{spec.path}: no image can be read")
    records = Records(
        store=DiskArray(folder),
        rows=np.arange(len(versions)),
        contents=string_array(decoded["contents"]),
        ids=string_array(ids) if spec.unit else None,
        labels=labels.matrix(names) if labels else np.empty((len(versions), 0), dtype=np.int8),
        label_names=names,
        attributes={column: string_array(values) for column, values in attributes.items()},
        passed_over=frozenset(rows.passed_over),
        doubts=(*of_unit, *of_split, *(labels.doubts(label_names) if labels else ())),
    )
    if labels:
        records = join_repeats(records, versions, spec, embedded=embedded, exclusive=labels.exclusive)
    return records.select(records.contents != "")


def _version(source: ImageSource) -> str:
    """A cache key for the image that takes no reading of its file."""
    if isinstance(source, bytes):
        return _content(source)
    try:
        status = source.stat()
    except OSError as error:
        return digest(str(source), error.errno)
    return digest([str(source), status.st_size, status.st_mtime_ns, status.st_ctime_ns])


def _content(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _bytes(source: ImageSource) -> bytes:
    if isinstance(source, bytes):
        return source
    try:
        if source.stat().st_size > MAX_FILE_BYTES:
            raise Unreadable(f"the file has more than {MAX_FILE_BYTES:,} bytes")
        return source.read_bytes()
    except OSError as error:
        # A transient I/O error must not be cached as a fault of the image.
        kind = Unreadable if isinstance(error, PermissionError | FileNotFoundError) else InputError
        raise kind(f"the file cannot be read ({error.strerror})") from error


def _decode_all(folder: Path, spec: Data, rows: ImageRows, versions: list[str], shape: Shape) -> None:
    """An image that is skipped keeps its index, with zeros for pixels and an empty hash."""
    contents: list[str] = []
    faults: dict[int, str] = {}

    def load(item: tuple[int, tuple[Row, ImageSource]]) -> tuple[str, str, Pixels]:
        index, (row, source) = item
        try:
            data = _bytes(source)
            return _version(source), _content(data), decode(data, shape)
        except Unreadable as error:
            if not spec.skip_unreadable:
                raise Skipped.refusal(f"{described(row, source)}: {error}") from error
            faults[index] = str(error)
            return _version(source), "", np.zeros(shape, dtype=np.uint8)
        except InputError as error:
            raise InputError(f"{described(row, source)}: {error}") from error

    def blocks() -> Iterator[Pixels]:
        items = enumerate(rows)
        at_once = int(np.clip(_BYTES_AT_ONCE // np.prod(shape), 1, _DECODED_AT_ONCE))
        # A volume takes gigabytes while it is decoded.
        with ThreadPoolExecutor(min(2 if len(shape) == 4 else 16, os.cpu_count() or 1)) as pool:
            for start in track(range(0, len(versions), at_once), f"Decoding {Path(spec.path).name}"):
                loaded = list(pool.map(load, islice(items, at_once)))
                if [version for version, _, _ in loaded] != versions[start : start + at_once]:
                    raise InputError(f"{spec.path} changed while it was being read")
                contents.extend(content for _, content, _ in loaded)
                yield np.stack([pixels for _, _, pixels in loaded])

    DiskArray.write(folder, blocks())
    write_json(folder / "contents.json", {"format": 1, "contents": contents, "faults": faults})

"""Reading a table of images. They are decoded and resized once, into a cache on disk."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from mixmin.config.data import Data
from mixmin.data import cells
from mixmin.data.disk_array import DiskArray
from mixmin.data.images import Pixels, Shape, decode, locate
from mixmin.data.labels import LabelReader
from mixmin.data.readers import read_rows
from mixmin.data.records import Records, texts
from mixmin.data.row import Column, Row
from mixmin.errors import InputError
from mixmin.progress import track
from mixmin.storage import cached, digest

Images = Records[DiskArray]

_DECODED_AT_ONCE = 64
_CACHE_FORMAT = 1


def read_images(
    spec: Data,
    shape: Shape,
    cache: Path,
    *,
    labels: LabelReader | None,
    label_names: tuple[str, ...] = (),
    keep: Sequence[str] = (),
) -> Images:
    """Read and check every row. Without `label_names`, the labels are those that occur."""
    columns = [
        image_column(spec),
        *([spec.unit] if spec.unit else []),
        *(labels.columns if labels else []),
        *keep,
    ]
    read = partial(read_rows, spec, columns, cache)
    ids, versions = [], []
    attributes: dict[str, list[str]] = {column: [] for column in keep}
    for row in read():
        versions.append(_version(_source(spec, row)))
        if spec.unit:
            ids.append(row.read(spec.unit, cells.unit_id))
        if labels:
            labels.add(row)
        for column, values in attributes.items():
            values.append(row.read(column, cells.text))

    folder = cache / "images" / digest(_CACHE_FORMAT, shape, versions)
    cached(folder, lambda partial: _decode_all(partial, spec, read, versions, shape))
    if labels and label_names:
        labels.warn_of_misspellings(label_names)
    names = label_names or (labels.names_seen() if labels else ())
    return Records(
        store=DiskArray(folder),
        rows=np.arange(len(versions)),
        contents=texts((folder / "contents.txt").read_text().split()),
        ids=texts(ids) if spec.unit else None,
        labels=labels.matrix(names) if labels else np.empty((len(versions), 0), dtype=np.int8),
        label_names=names,
        attributes={column: texts(values) for column, values in attributes.items()},
    )


def image_column(spec: Data) -> Column:
    return spec.input or ("image", "img", "file_name")


def _source(spec: Data, row: Row) -> bytes | Path:
    return row.read(image_column(spec), partial(locate, folder=spec.image_root or row.folder))


def _version(source: bytes | Path) -> str:
    """Tells whether the cache still holds this image, without reading a file."""
    if isinstance(source, bytes):
        return _content(source)
    status = source.stat()
    return digest(str(source), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _content(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _decode_all(
    folder: Path, spec: Data, read: Callable[[], Iterator[Row]], versions: list[str], shape: Shape
) -> None:
    contents: list[str] = []

    def load(row: Row) -> tuple[str, str, Pixels]:
        source = _source(spec, row)
        try:
            data = source if isinstance(source, bytes) else source.read_bytes()
            return _version(source), _content(data), decode(data, shape)
        except (InputError, OSError) as error:
            named = "" if isinstance(source, bytes) or str(source) == row.place else f", {source}"
            raise InputError(f"{row.place}{named}: {error}") from error

    def blocks() -> Iterator[Pixels]:
        rows = read()
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            for start in track(range(0, len(versions), _DECODED_AT_ONCE), f"Decoding {Path(spec.path).name}"):
                loaded = list(pool.map(load, islice(rows, _DECODED_AT_ONCE)))
                if [version for version, _, _ in loaded] != versions[start : start + _DECODED_AT_ONCE]:
                    raise InputError(f"{spec.path} changed while it was being read")
                contents.extend(content for _, content, _ in loaded)
                yield np.stack([pixels for _, _, pixels in loaded])

    DiskArray.write(folder, blocks())
    (folder / "contents.txt").write_text("\n".join(contents))

"""An array that stays on disk, so that memory does not grow with the number of records."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixmin.errors import InputError
from mixmin.storage import digest, read_json, write_json

Indices = NDArray[np.int64]


def damaged_cache(folder: Path) -> InputError:
    return InputError(f"the cache {folder} is damaged; delete it, and it will be made again")


class DiskArray:
    """Rows of one shape in a folder. They are read, not mapped: mapped pages count as resident memory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        header = read_json(folder / "header.json")
        self.shape: tuple[int, ...] = tuple(header["shape"])
        self.dtype = np.dtype(header["dtype"])
        self._file = folder / "rows.bin"
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if not self._file.is_file() or self._file.stat().st_size != len(self) * self._row_bytes:
            raise damaged_cache(folder)

    @staticmethod
    def write(folder: Path, blocks: Iterable[NDArray[Any]]) -> None:
        """Store blocks of rows, of which there is at least one."""
        length = 0
        with (folder / "rows.bin").open("wb") as file:
            for block in blocks:
                file.write(block.tobytes())
                length += len(block)
        header = {"format": 1, "shape": [length, *block.shape[1:]], "dtype": block.dtype.str}
        write_json(folder / "header.json", header)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        found = np.empty((len(rows), *self.shape[1:]), dtype=self.dtype)
        target = found.reshape(-1).view(np.uint8).data
        # Neighbouring rows come in one read.
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
        with self._file.open("rb", buffering=0) as file:
            for start, stop in zip(starts, [*starts[1:], len(rows)], strict=False):
                file.seek(int(rows[start]) * self._row_bytes)
                wanted = target[start * self._row_bytes : stop * self._row_bytes]
                # One read may give less than it is asked for, and on Linux never gives 2 GiB.
                while wanted:
                    if not (count := file.readinto(wanted)):
                        raise IndexError(f"row {rows[stop - 1]} is past the end of {self.folder}")
                    wanted = wanted[count:]
        return found


class MemoryArray(DiskArray):
    """For rows so short that seeking each would cost more than holding all. Its folder is only a name."""

    def __init__(self, rows: NDArray[Any]) -> None:
        self._rows, self.shape, self.dtype = rows, rows.shape, rows.dtype
        self.folder = Path(digest(rows.shape, rows.tobytes()))

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        return self._rows.take(rows, axis=0)

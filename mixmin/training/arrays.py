"""Arrays that the ranks compute together and keep on disk."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from mixmin.data.disk_array import DiskArray
from mixmin.storage import cached
from mixmin.training.ranks import Ranks
from proxies.base import Block


def cached_array(folder: Path, blocks: Iterator[Block], ranks: Ranks) -> DiskArray:
    """`blocks` is lazy, and comes from `Ranks.map`. Machines need not share the folder."""
    if not all(ranks.gather(folder.exists())):
        if ranks.first_on_machine:
            folder.parent.mkdir(parents=True, exist_ok=True)
            # No lock is held meanwhile: a rank that waited for it would hold up the others' blocks.
            with TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
                DiskArray.write(Path(scratch), blocks)
                cached(folder, lambda partial: _move_files(Path(scratch), partial))
        deque(blocks, maxlen=0)
        ranks.gather(None)
    return DiskArray(folder)


def _move_files(source: Path, target: Path) -> None:
    for file in source.iterdir():
        file.rename(target / file.name)

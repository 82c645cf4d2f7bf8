"""The folder of a run whose caller names none. It outlives an interruption, so that the charge does too."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from mixmin.errors import explained
from mixmin.runs.folder import RunFolder
from mixmin.storage import remove


@contextmanager
def scratch_folder(ledger: Path, key: str) -> Iterator[Path]:
    """The same one for the same `key`, unless another job is in it. It is deleted when the block ends, and
    kept if that fails after a charge. It lies beside the ledger, whose place is trusted and lasts."""
    for slot in count():
        root = ledger.with_name(f"{ledger.name}.unfinished-{key[:16]}-{slot}")
        with explained(f"cannot work beside the ledger, in {root}"):
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                lock = FileLock(root / "lock", timeout=0).acquire()
            except Timeout:
                continue
        break
    has_ended = False
    try:
        with lock:
            yield root
        has_ended = True
    finally:
        if has_ended or not RunFolder(root, root).state.exists():
            remove(root)

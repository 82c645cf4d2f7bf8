"""Digests, and writing that either happens whole or not at all."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from mixmin.errors import InputError

_as_json = json.JSONEncoder(sort_keys=True).encode


def digest(*parts: Any) -> str:
    """A hash of byte strings and JSON values."""
    whole = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else _as_json(part).encode()
        whole.update(hashlib.sha256(data).digest())
    return whole.hexdigest()[:32]


def digest_files(path: Path) -> str:
    """A hash of a file's bytes, or of the names and bytes in a folder. Moving either leaves it as it is."""
    if path.is_dir():
        return digest({entry.name: digest_files(entry) for entry in path.iterdir() if _is_content(entry)})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _is_content(entry: Path) -> bool:
    return not entry.name.startswith(".") and entry.name != "__pycache__"


@contextmanager
def replacing(target: Path, *, scratch: Path | None = None) -> Iterator[Path]:
    """Give a path at which to make a file or a folder, which then becomes `target` in one step.

    It lies in `scratch`, or else beside `target`. One process at a time may replace a given target.
    """
    partial = (scratch or target.parent) / f".{target.name}.partial"
    partial.parent.mkdir(parents=True, exist_ok=True)
    remove(partial)
    try:
        yield partial
        flush(partial)
        target.parent.mkdir(parents=True, exist_ok=True)
        move(partial, target)
    except Exception as error:
        # safetensors and tokenizers report a full disk as errors of their own.
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(target)) from error
        raise
    finally:
        remove(partial)


def move(source: Path, target: Path) -> None:
    """Each appears or disappears in one step, also where the two lie on different file systems."""
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with replacing(target) as partial:
            copy(source, partial)
        hidden = source.with_name(f".{source.name}.partial")
        remove(hidden)
        remove(source.rename(hidden))


def copy(source: Path, target: Path) -> None:
    """Without the modes, since safetensors makes its files readable by their owner alone."""
    if source.is_dir():
        shutil.copytree(source, target, copy_function=shutil.copyfile)
    else:
        shutil.copyfile(source, target)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's files, would survive a loss of power."""
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("r+b") as written:
                os.fsync(written.fileno())


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def cached(folder: Path, build: Callable[[Path], None]) -> Path:
    """Have `build` fill `folder` unless it is there. Of several processes one builds, and the rest wait."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if not folder.exists():
                with replacing(folder) as partial:
                    partial.mkdir()
                    build(partial)
    return folder


def write_json(path: Path, content: dict[str, Any], *, scratch: Path | None = None) -> None:
    write_text(
        path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n", scratch=scratch
    )


def write_text(path: Path, text: str, *, scratch: Path | None = None) -> None:
    with replacing(path, scratch=scratch) as partial:
        partial.write_text(text, encoding="utf-8")


def read_json(path: Path, *, newest_format: int = 1) -> dict[str, Any]:
    """Read a file of ours. Each says its format, so that an older mixmin never misreads a newer one's."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error
    found = content.get("format") if isinstance(content, dict) else None
    if found not in range(1, newest_format + 1):
        raise InputError(f"{path} has format {found!r}, and this mixmin reads up to format {newest_format}")
    return dict(content)


def free_name(name: str, taken: Container[str]) -> str:
    """A name for a column of ours that none of the user's has."""
    return free_name(f"{name}_", taken) if name in taken else name


def spreadsheet_text(cell: str) -> str:
    """A CSV cell that a spreadsheet shows as text, and never runs as a formula."""
    return (
        f"'{cell}"
        if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
        else cell
    )

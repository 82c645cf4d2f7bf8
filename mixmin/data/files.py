"""The files that a `path` of the config stands for, in a fixed order."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from fnmatch import filter as matching
from functools import cache
from itertools import takewhile
from pathlib import Path

from mixmin.errors import InputError

_WILDCARD = re.compile(r"[*?[]")
# Excel's lock files, and what macOS and Windows leave in folders and archives.
_CLUTTER = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")
_DIGEST = re.compile(r"[0-9a-f]{32}")
_RELEASED = ("privacy.json", "weights.json", "backbone/pretraining.json")
_RUN_MARKERS = {
    "private": ("lock",),
    "release": _RELEASED,
    "not-private": _RELEASED,
    "export": ("model/mixmin.json",),
}
# A Maildir's indexes and half-delivered mail. Each is known by its own path, and not by what lies beside it.
_MAILDIR_CLUTTER = re.compile(
    r"tmp/\d{9,}\.\w+\..+|.*/(dovecot[-.].*|courierimap\w+|maildir(folder|size)|subscriptions)"
)


def is_hub_id(path: str) -> bool:
    return path.count("/") == 1 and not Path(path).is_absolute() and not Path(path).exists()


def root_of(path: Path) -> Path:
    """The folder below which the names of folders mean something: a class, a patient, a mailbox."""
    return path.parent if path.is_file() else _split_glob(path)[0]


def _split_glob(path: Path) -> tuple[Path, str]:
    """The literal start of a path, and the pattern after it. What exists is literal: `data [2026]/*.csv`."""
    start = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    for part in (start, *start.parents):
        if re.search(r"[*?]", part.name) and len(matching(os.listdir(part.parent), part.name)) > 1:  # noqa: PTH208
            raise InputError(f"{part} exists, and as a pattern it matches other names too; rename it")
    rest = path.parts[len(start.parts) :]
    literal = list(takewhile(lambda name: not _WILDCARD.search(name), rest))
    return start.joinpath(*literal), "/".join(rest[len(literal) :])


def files_at(path: Path) -> Iterator[Path]:
    """A file, a folder's files, or those that a glob takes in. There are none where nothing exists."""
    start, pattern = _split_glob(path)
    names = glob.glob(pattern, root_dir=start, recursive=True) if pattern else [""]  # noqa: PTH207
    is_output = cache(_is_output)
    for match in sorted(start / name for name in names):
        if any(map(is_output, takewhile(start.__ne__, (match, *match.parents)))):
            continue
        if match.is_dir():
            # Under ** a folder's files are matches too.
            yield from () if "**" in pattern else walk(match)
        elif pattern or match.exists():
            yield match


def _is_output(folder: Path) -> bool:
    """A part of a run's folder, or an entry of a cache: it is named by a digest, with a lock beside it."""
    if _DIGEST.fullmatch(folder.name):
        return folder.with_name(f".{folder.name}.lock").is_file()
    return any((folder / name).is_file() for name in _RUN_MARKERS.get(folder.name, ()))


def named_files(path: Path) -> list[Path]:
    if files := list(files_at(path)):
        return files
    raise InputError(f"{path} {'holds no files' if path.exists() else 'does not exist'}")


def walk(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The files at any depth, except hidden ones and mixmin's own. Links are followed, but no cycle."""
    if (real := folder.resolve()) in _above:
        return
    try:
        with os.scandir(folder) as entries:
            listed = sorted((entry.name, entry.is_dir()) for entry in entries)
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from error
    for name, is_folder in listed:
        if is_folder:
            # A Maildir keeps its folders hidden: .Sent/cur.
            visible = not name.startswith(_CLUTTER) or (folder / name / "cur").is_dir()
            if visible and not _is_output(folder / name):
                yield from walk(folder / name, _above | {real})
        elif not name.startswith(_CLUTTER) and not _MAILDIR_CLUTTER.fullmatch(f"{folder.name}/{name}"):
            yield folder / name

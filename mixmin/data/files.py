"""The files that a `path` of the config stands for, in a fixed order."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from mixmin.errors import InputError

_WILDCARD = re.compile(r"[*?[]")
# Excel's lock files, and what macOS and Windows leave in folders and archives.
_CLUTTER = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")


def root_of(path: Path) -> Path:
    """The folder below which the names of folders mean something: a class, a patient, a mailbox."""
    if path.exists():
        return path if path.is_dir() else path.parent
    return Path(*takewhile(lambda part: not _WILDCARD.search(part), path.parts))


def named_files(path: Path) -> Iterator[Path]:
    """One file, or the files that a glob matches, with those in the folders that it matches."""
    matches = [path] if path.is_file() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise InputError(f"{path} does not exist")
    # Under ** a folder's files are matches too.
    folders_too = "**" not in str(path)
    for match in matches:
        if not match.is_dir():
            yield match
        elif folders_too:
            yield from walk(match)


def walk(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The files at any depth, without hidden ones. Links are followed, though not in a circle."""
    if (real := folder.resolve()) in _above:
        return
    try:
        with os.scandir(folder) as entries:
            listed = sorted((entry.name, entry.is_dir()) for entry in entries)
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from error
    if ("cur", True) in listed and ("new", True) in listed:
        # Beside its messages, a Maildir holds indexes and half-delivered mail.
        listed = [(name, is_folder) for name, is_folder in listed if is_folder and name != "tmp"]
    for name, is_folder in listed:
        # A Maildir keeps its folders hidden: .Sent/cur.
        if not name.startswith(_CLUTTER) or (is_folder and (folder / name / "cur").is_dir()):
            yield from walk(folder / name, _above | {real}) if is_folder else [folder / name]

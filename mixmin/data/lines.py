"""The lines of a text file, however it was compressed and encoded."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow

from mixmin.errors import InputError

MAX_LINE_CHARACTERS = 256 * 2**20
READ_ERRORS = (OSError, EOFError, UnicodeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
        if len(names) != 1:
            raise InputError(f"{path} holds {len(names)} files; unpack it, and name the one to read")
        try:
            return archive.open(names[0])
        except RuntimeError as error:  # A password, or a method that Python lacks.
            raise InputError(f"cannot read {path}; unpack it ({error})") from error


_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
    ".zst": lambda path: io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd")),
}


def format_suffix(path: Path) -> str:
    """`.jsonl` for both `a.jsonl` and `a.JSONL.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


def open_bytes(path: Path) -> Any:
    opener = _OPENERS.get(path.suffix.lower())
    return opener(path) if opener else path.open("rb")


def read_text(path: Path) -> str:
    lines, length = [], 0
    for line in read_lines(path):
        lines.append(line)
        length += len(line)
        if length > MAX_LINE_CHARACTERS:
            raise InputError(f"{path} is one record of more than {MAX_LINE_CHARACTERS:,} characters")
    return "".join(lines)


def read_lines(path: Path) -> Iterator[str]:
    """Lines with their endings. Each is UTF-8 if it can be, and otherwise Windows-1252, by itself."""
    try:
        with open_bytes(path) as raw:
            encoding = _encoding(raw.peek(4)[:4])
            errors = "surrogateescape" if encoding == "utf-8" else "strict"
            stream = io.TextIOWrapper(raw, encoding=encoding, errors=errors, newline="")
            while line := stream.readline(MAX_LINE_CHARACTERS + 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise InputError(f"{path} has a line of more than {MAX_LINE_CHARACTERS:,} characters")
                yield cp1252_if_not_utf8(line).removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")
    except READ_ERRORS as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if start[1::2] == b"\0\0":
        return "utf-16-le"
    return "utf-16-be" if start[::2] == b"\0\0" else "utf-8"


def cp1252_if_not_utf8(line: str) -> str:
    try:
        line.encode()
    except UnicodeEncodeError:
        return line.encode(errors="surrogateescape").decode("cp1252", errors="backslashreplace")
    return line

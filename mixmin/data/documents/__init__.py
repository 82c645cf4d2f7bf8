"""Reading text, one document at a time. Each is read by itself, so no user's text can change another's."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mixmin.config.data import Data, Private
from mixmin.data import cells
from mixmin.data.lines import cp1252_if_not_utf8, format_suffix, read_text
from mixmin.data.mail.boxes import is_mail
from mixmin.data.mail.rows import MAIL_COLUMNS, file_rows, holds_mail, looks_like_mail, message_row
from mixmin.data.skipped import Skipped
from mixmin.data.tables.readers import Formats, folder_cells, read_rows
from mixmin.data.tables.row import Column, Row
from mixmin.errors import InputError

log = logging.getLogger("mixmin")

_TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
_TEXT_COLUMNS = ("text", "content", "body", "message")


@dataclass(frozen=True)
class Document:
    text: str
    """Never empty."""
    unit: str | None = None
    """Its unit's id, or None where the config names no `unit`."""
    attributes: dict[str, str] = field(default_factory=dict)
    """Other columns that were asked for, as text."""


def read_documents(spec: Data, cache: Path, *, keep: Sequence[str] = ()) -> Iterator[Document]:
    """The documents that pass `spec.where`, in a fixed order. No more is read or downloaded than is taken."""
    found = empty = 0
    where = cells.folded_filter(spec.where)
    for row in filter(lambda row: row.matches(where), _text_rows(spec, cache, keep)):
        unit = row.read(spec.unit, cells.unit_id) if spec.unit else None
        if text := row.read("text", _document_text):
            found += 1
            yield Document(text, unit, {column: row.read(column, cells.text) for column in keep})
        else:
            empty += 1
    if not found + empty:
        raise InputError(f"{spec.path} has no rows" + (f" where {spec.where}" if spec.where else ""))
    if not found:
        raise InputError(f"{spec.path}: every document is empty")
    if empty:
        log.warning("%s: left out %d documents that are empty or only quote others", spec.path, empty)


def _text_rows(spec: Data, cache: Path, keep: Sequence[str]) -> Iterator[Row]:
    """Rows whose column `text` holds the document."""
    column: Column = spec.input or _TEXT_COLUMNS
    asked = filter(None, (spec.unit, *keep, *spec.where))
    required = [column, *(name for name in asked if cells.folded(name) not in MAIL_COLUMNS)]
    formats = Formats("text files or mail", _is_text, _file_rows, record_columns=("file",), stream=True)
    skipped = Skipped(spec)
    found = False
    for row in read_rows(spec, required, cache, formats):
        cell = row.read(column, lambda cell: cell)
        if not holds_mail(row, cell, spec):
            if not found and looks_like_mail(cell):
                log.warning("%s starts like a raw message; if this is mail, set `preset: mail`", row.location)
            found = True
            yield Row({**row.cells, "text": cell}, row.location, row.folder)
        elif message := message_row(row, column, spec, skipped):
            if not found and spec.mail_reader == "legacy" and isinstance(spec, Private):
                log.warning(
                    "%s is read as mixmin 0.1.0 read it, which leaves more quoted text in; before a new "
                    "charge, set private.mail_reader to current",
                    spec.path,
                )
            found = True
            yield message
    skipped.report()
    if spec.sent_only and not found:
        raise InputError(f"{spec.path}: sent_only finds no message in a folder such as Sent or sent_items")


def _is_text(file: Path) -> bool:
    return format_suffix(file) in _TEXT_SUFFIXES or is_mail(file)


def _file_rows(file: Path, root: Path, spec: Data) -> Iterable[Row]:
    """In ROOT/OWNER/.../FOLDER/NAME.txt, `owner`, `folder` and `file` can serve as the unit."""
    if format_suffix(file) not in _TEXT_SUFFIXES or spec.preset == "mail":
        return (row.with_defaults({spec.input or "text": row.cells["text"]}) for row in file_rows(file, root))
    parts = file.relative_to(root).parts
    names = {"file": "/".join(parts), **folder_cells(file, parts[:-1], spec)}
    return [Row({**names, spec.input or "text": read_text(file)}, str(file), root)]


def _document_text(cell: object) -> str:
    if isinstance(cell, list | dict):
        raise InputError(f"expected text, not {cell!r:.60}")
    if isinstance(cell, bytes):
        cell = cp1252_if_not_utf8(cell.decode(errors="surrogateescape"))
    if not isinstance(cell, str):
        return cells.text(cell)
    # JSON can hold half of a surrogate pair, which no tokenizer takes.
    whole = cell.encode("utf-16", errors="surrogatepass").decode("utf-16", errors="replace")
    return whole.replace("\r\n", "\n").replace("\r", "\n").strip()

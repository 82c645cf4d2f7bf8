"""Reading text, one document at a time. Each is read by itself, so no user's text can change another's."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from mixmin.config.data import Data, Private
from mixmin.data import cells
from mixmin.data.documents.chats import (
    ASSISTANT,
    USER,
    Context,
    Turn,
    Turns,
    as_turns,
    read_turns,
    up_to_last_answer,
)
from mixmin.data.documents.plain import document_text
from mixmin.data.lines import format_suffix, read_text
from mixmin.data.mail.boxes import is_mail
from mixmin.data.mail.rows import MAIL_COLUMNS, file_rows, holds_mail, looks_like_mail, message_row
from mixmin.data.skipped import Skipped
from mixmin.data.tables.readers import Formats, folder_cells, read_rows, warn_once
from mixmin.data.tables.row import Column, Row
from mixmin.data.units import leaves_unit_out, person_doubts, unit_doubt
from mixmin.errors import InputError

log = logging.getLogger("mixmin")

_TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
_TEXT_COLUMNS = ("text", "content", "body", "message")
_ANSWER_COLUMNS = ("completion", "answer", "response", "output", *_TEXT_COLUMNS)
_LABEL_COLUMNS = ("label", "labels")


@dataclass(frozen=True)
class Document:
    text: str
    """Never empty."""
    unit: str | None = None
    """Its unit's id, or None where the config names no `unit`."""
    attributes: dict[str, str] = field(default_factory=dict)
    """Other columns that were asked for, as text."""
    turns: Turns = ()
    """Of a chat."""
    row: Row | None = field(default=None, compare=False)
    doubts: tuple[str, ...] = field(default=(), compare=False)
    """As in `Records`, of the set as far as it has been read."""

    @classmethod
    def of_turns(cls, turns: Turns) -> Document:
        """No content holds a carriage return, so other turns give another text."""
        written = (f"{turn.role}{' 0' * isinstance(turn, Context)}:\n{turn.content}" for turn in turns)
        return cls("\r".join(written), turns=turns)


def read_documents(
    spec: Data, cache: Path, *, keep: Sequence[str] = (), label_columns: Sequence[Column] = ()
) -> Iterator[Document]:
    """The documents that pass `spec.where`, in a fixed order. No more is read or downloaded than is taken."""
    found = empty = 0
    where = cells.folded_filter(spec.where)
    of_mail: list[str] = []
    of_unit: tuple[str, ...] = ()
    for row in filter(lambda row: row.matches(where), _text_rows(spec, cache, keep, label_columns, of_mail)):
        of_unit = of_unit or person_doubts(spec, row)
        unit = row.read(spec.unit, cells.unit_id) if spec.unit else None
        if (document := _document(row, spec)).text:
            found += 1
            attributes = {column: row.read(column, cells.text) for column in keep}
            yield Document(document.text, unit, attributes, document.turns, row, (*of_mail, *of_unit))
        else:
            empty += 1
    if not found + empty:
        raise InputError(f"{spec.path} has no rows" + (f" where {spec.where}" if spec.where else ""))
    if not found:
        raise InputError(f"{spec.path}: every document is empty" + " or has no answer" * spec.holds_chats)
    if empty:
        reason = "have no answer" if spec.holds_chats else "only quote others"
        log.warning("%s: left out %d documents that are empty or %s", spec.path, empty, reason)


def _column(spec: Data) -> Column:
    return spec.input or (_ANSWER_COLUMNS if spec.prompt else "messages" if spec.chat else _TEXT_COLUMNS)


def _document(row: Row, spec: Data) -> Document:
    if spec.prompt:
        asked = tuple(turn for name in spec.prompts for turn in row.read(name, partial(as_turns, role=USER)))
        if len(spec.prompts) > 1 and asked:
            asked = (Turn(USER, "\n\n".join(turn.content for turn in asked)),)
        elif (
            cells.folded(spec.prompt) == "instruction"
            and cells.folded(spec.input) != "input"
            and row.has("input")
        ):
            warn_once(
                f"{spec.path}: the column 'input' is not read; for that, set `prompt: [instruction, input]`"
            )
        answer = row.read(_column(spec), partial(as_turns, role=ASSISTANT))
        return Document.of_turns(up_to_last_answer(asked + answer) if answer else ())
    return row.read(_column(spec), _chat) if spec.holds_chats else Document(row.read("text", document_text))


def _chat(cell: object) -> Document:
    if (turns := read_turns(cell)) is None:
        return Document(document_text(cell))
    chat = Document.of_turns(up_to_last_answer(turns))
    # A record is known by what its cell holds, also where that is a chat written as JSON.
    return replace(chat, text=document_text(cell)) if chat.turns and isinstance(cell, str) else chat


def _text_rows(
    spec: Data, cache: Path, keep: Sequence[str], label_columns: Sequence[Column], doubts: list[str]
) -> Iterator[Row]:
    """Rows whose column `text` holds the document, unless that is a chat. It adds to `doubts`."""
    column, plain = _column(spec), not spec.holds_chats
    asked = filter(None, (*spec.prompts, spec.unit, *keep, *spec.where))
    required = [column, *(name for name in asked if cells.folded(name) not in MAIL_COLUMNS), *label_columns]
    formats = _IN_CLASS_FOLDERS if label_columns else TEXT_FORMATS
    skipped = Skipped(spec)
    found = False
    for row in read_rows(spec, required, cache, formats):
        cell = row.read(column, lambda cell: cell)
        if not holds_mail(row, cell, spec):
            if not found and looks_like_mail(cell):
                doubts += _raw_mail_doubts(spec, row)
            found = True
            yield Row({**row.cells, "text": cell}, row.location, row.folder) if plain else row
        elif message := message_row(row, column, spec, skipped):
            found = True
            yield message
    skipped.report()
    if spec.sent_only and not found:
        raise InputError(
            f"{spec.path}: no message is in a folder such as Sent or sent_items; to read all folders, "
            "set `sent_only: false`"
        )


def _raw_mail_doubts(spec: Data, row: Row) -> list[str]:
    """Read as plain text, a reply trains on the words that it quotes, outside their writer's guarantee."""
    fault = f"{row.location} starts like a raw message; if this is mail, set `preset: mail`"
    if not isinstance(spec, Private):
        log.warning("%s", fault)
        return []
    doubts = [] if "preset" in spec.model_fields_set else [f"{fault}, and if it is not, `preset: null`"]
    return doubts + [unit_doubt(spec, "messages say who wrote them", "sender")] * leaves_unit_out(spec)


def _is_text(file: Path) -> bool:
    return format_suffix(file) in _TEXT_SUFFIXES or is_mail(file)


def _file_rows(file: Path, root: Path, spec: Data, *, by_class: bool = False) -> Iterable[Row]:
    """In ROOT/OWNER/.../FOLDER/NAME.txt, `owner`, `folder` and `file` can serve as the unit. Where labels are
    read, ROOT holds a folder for each class first."""
    parts = file.relative_to(root).parts
    labels = dict.fromkeys(_LABEL_COLUMNS, parts[0] if len(parts) > 1 else None) if by_class else {}
    if format_suffix(file) not in _TEXT_SUFFIXES or spec.preset == "mail":
        rows = file_rows(file, root / parts[0] if labels.get("label") else root)
        return (row.with_defaults({spec.input or "text": row.cells["text"], **labels}) for row in rows)
    names = {"file": "/".join(parts), **labels, **folder_cells(file, parts[by_class:-1], spec)}
    return [Row({**names, spec.input or "text": read_text(file)}, str(file), root)]


TEXT_FORMATS = Formats("text files or mail", _is_text, _file_rows, record_columns=("file",), stream=True)
_IN_CLASS_FOLDERS = replace(
    TEXT_FORMATS,
    read_record=partial(_file_rows, by_class=True),
    record_columns=("file", *_LABEL_COLUMNS, "folder", "owner"),
)

"""Public prompts for a language model."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from mixmin.config.data import Data
from mixmin.data.documents import Document
from mixmin.data.documents.chats import ASSISTANT, read_turns
from mixmin.data.documents.plain import document_text
from mixmin.data.lines import format_suffix, read_lines
from mixmin.data.tables.readers import Formats, read_rows
from mixmin.errors import InputError

_COLUMNS = ("prompt", "messages", "text")


def read_prompts(path: Path) -> list[Document]:
    """A line of a text file, or a row of a table. Empty ones are passed over."""
    if not path.is_file():
        raise InputError(f"--prompts: there is no file {path}")
    if format_suffix(path) == ".txt":
        found = [Document(document_text(line)) for line in read_lines(path)]
    else:
        with TemporaryDirectory() as cache:
            rows = read_rows(Data(path=str(path.absolute())), [_COLUMNS], Path(cache), Formats())
            found = [row.read(_COLUMNS, partial(_prompt, is_chat=not row.has("prompt"))) for row in rows]
    if not (prompts := [prompt for prompt in found if prompt.text]):
        raise InputError(f"--prompts: {path} has none")
    return prompts


def _prompt(cell: object, *, is_chat: bool) -> Document:
    """A chat's last answer is the one to be written anew."""
    if (turns := read_turns(cell) if is_chat or isinstance(cell, list) else None) is None:
        return Document(document_text(cell))
    return Document.of_turns(turns[:-1] if turns and turns[-1].role == ASSISTANT else turns)


def as_columns(prompt: Document) -> dict[str, object]:
    if prompt.turns:
        return {"messages": [turn._asdict() for turn in prompt.turns]}
    return {"prompt": prompt.text} if prompt.text else {}

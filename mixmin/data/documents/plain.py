"""A cell as the text that a tokenizer is given."""

from __future__ import annotations

from mixmin.data import cells
from mixmin.data.lines import cp1252_if_not_utf8
from mixmin.errors import InputError


def document_text(cell: object) -> str:
    if isinstance(cell, list | dict):
        hint = "; if these are chats, set `chat: true`" if isinstance(cell, list) else ""
        raise InputError(f"expected text, not {cell!r:.60}{hint}")
    if isinstance(cell, bytes):
        cell = cp1252_if_not_utf8(cell.decode(errors="surrogateescape"))
    if not isinstance(cell, str):
        return cells.text(cell)
    # JSON can hold half of a surrogate pair, which no tokenizer takes.
    whole = cell.encode("utf-16", errors="surrogatepass").decode("utf-16", errors="replace")
    return whole.replace("\r\n", "\n").replace("\r", "\n").strip()

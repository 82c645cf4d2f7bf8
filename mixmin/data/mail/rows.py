"""Messages as rows, with the columns `text`, `sender`, `mailbox`, `folder`, `subject` and `date`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from mixmin.config.data import Data
from mixmin.data.cells import folded, text
from mixmin.data.mail.boxes import is_folder_name, is_sent, mailbox_and_folder, messages
from mixmin.data.mail.message import address, has_headers, read_message
from mixmin.data.skipped import Skipped
from mixmin.data.tables.row import Column, Row
from mixmin.errors import InputError

_SENDER, _MAILBOX = ("sender", "from"), ("mailbox", "owner")
MAIL_COLUMNS = (*_SENDER, *_MAILBOX, "folder", "subject", "date")
_FILE_COLUMN = ("file", "path", "filename", "file_name")


class RawMessage(bytes):
    """A cell that is a message for certain, since it comes from a file of mail."""


def file_rows(file: Path, root: Path) -> Iterator[Row]:
    parts = file.relative_to(root).parts
    owner = (root.parent if root.name == "Maildir" else root).name
    for location, raw in messages(file):
        mailbox, folder = mailbox_and_folder(parts[:-1] if location == str(file) else parts, owner)
        cells = {"text": RawMessage(raw), "file": "/".join(parts), "mailbox": mailbox, "folder": folder}
        yield Row(cells, location, root)


def holds_mail(row: Row, cell: object, spec: Data) -> bool:
    """A table's row is mail if the config says so, or asks it for a column that only its headers can give."""
    if isinstance(cell, RawMessage) or spec.preset == "mail" or spec.sent_only:
        return True
    wanted = folded(spec.unit)
    return wanted in (*_SENDER, *_MAILBOX) and not row.has(wanted) and looks_like_mail(cell)


def looks_like_mail(cell: object) -> bool:
    return isinstance(cell, str | bytes) and has_headers(_raw(cell[:4096]))


def message_row(row: Row, column: Column, spec: Data, skipped: Skipped) -> Row | None:
    """The row with its message read, or None where it is not wanted. A table's own columns come first."""
    try:
        message = row.read(column, lambda cell: read_message(_raw(cell)))
    except InputError as error:
        skipped.add(str(error))
        return None
    if row.has(_FILE_COLUMN) and (folders := row.read(_FILE_COLUMN, text).replace("\\", "/").split("/")[:-1]):
        mailbox, folder = mailbox_and_folder([name for name in folders if name not in ("", ".")], "")
        row = row.with_defaults({"mailbox": mailbox, "folder": folder})
    labels = message.pop("labels")
    if spec.sent_only:
        if not labels and not row.has("folder"):
            raise InputError(
                f"{row.location}: sent_only needs a column `folder`, or `file` with OWNER/FOLDER/NAME"
            )
        # Where `path` is one person's mail, what stands in the owner's place is a folder.
        folders = [row.read(name, text) for name in ("folder", "mailbox") if row.has(name)]
        if not any(map(is_sent, [labels, *folders])):
            return None
    sender = address(row.read(_SENDER, text)) if row.has(_SENDER) else message["sender"]
    cells = {"text": message["text"], **dict.fromkeys(_SENDER, sender)}
    if row.has(_MAILBOX):
        cells |= dict.fromkeys(_MAILBOX, row.read(_MAILBOX, text))
    if folded(spec.unit) in _SENDER and not sender:
        skipped.add(f"{row.location}: the message has no sender")
        return None
    if folded(spec.unit) in _MAILBOX and is_folder_name(cells.get("mailbox", "")):
        raise InputError(
            f"{row.location}: {cells['mailbox']!r} is one person's folder and not a mailbox; `path` must "
            "be the folder that holds a folder or an mbox for each person"
        )
    return row.with_cells(cells).with_defaults(message)


def _raw(cell: object) -> bytes:
    if isinstance(cell, list | dict):
        raise InputError(f"expected a message, not {cell!r:.60}")
    if isinstance(cell, bytes):
        return cell
    return (cell if isinstance(cell, str) else text(cell)).encode(errors="replace")

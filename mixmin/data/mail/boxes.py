"""How mail is kept: a file a message (Maildir, the CMU Enron tree, .eml), or many in an mbox."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mixmin.data.cells import folded
from mixmin.data.lines import MAX_LINE_CHARACTERS, READ_ERRORS, format_suffix, open_bytes
from mixmin.data.mail.message import has_headers
from mixmin.errors import InputError

# A body's own "From here on" is not always escaped, so a separator must have its time too.
_SEPARATOR = re.compile(
    rb"From ((?=.*\d{4}).{0,200}\b(Mon|Tue|Wed|Thu|Fri|Sat|Sun)"
    rb",? +\w{1,3} +\w{1,3} +(\d{4} +)?\d\d?:\d\d.*|-? ?\r?)\n"
)
_ESCAPED_FROM = re.compile(rb">+From ")
_MBOX_SUFFIX = re.compile(r"\.(mbox|mbx|sbd)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
_MBOX_SUFFIXES = (".mbox", ".mbx")
_MAILDIR_PARTS = ("cur", "new")
_SENT = re.compile(
    r"sent( (items|mail|messages))?|gesendet(e (elemente|objekte))?|(éléments |messages )?envoyés"
    r"|(elementos )?enviados|posta inviata|verzonden items"
)
_USUAL_FOLDERS = frozenset(
    {"inbox", "drafts", "trash", "deleted items", "all documents", "archive", "outbox"}
)


def is_mail(file: Path) -> bool:
    if format_suffix(file) in (".eml", *_MBOX_SUFFIXES) or file.parent.name in _MAILDIR_PARTS:
        return True
    if file.name.endswith(".") and file.name[:-1].isdigit():
        return True
    try:
        with open_bytes(file) as stream:
            start = stream.read(4096)
    except READ_ERRORS as error:
        raise InputError(f"cannot read {file}: {error}") from error
    return bool(_SEPARATOR.match(start)) or has_headers(start)


def messages(file: Path) -> Iterator[tuple[str, bytes]]:
    """Each raw message in a file, with its location. An mbox is streamed, which `mailbox.mbox` cannot do."""
    location, raw, is_mbox = str(file), bytearray(), False
    try:
        with open_bytes(file) as stream:
            lines = iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), b"")
            for number, line in enumerate(lines, start=1):
                # In a file of one message, a body that looks like an mbox must not bring in other senders.
                may_separate = is_mbox or (len(raw) < 8 and not raw.strip() and not _holds_one_message(file))
                if may_separate and _SEPARATOR.fullmatch(line.removeprefix(b"\xef\xbb\xbf")):
                    if is_mbox:
                        yield location, bytes(raw)
                    location, raw, is_mbox = f"{file}, line {number}", bytearray(), True
                else:
                    raw += line[1:] if is_mbox and _ESCAPED_FROM.match(line) else line
                    if len(raw) > MAX_LINE_CHARACTERS:
                        raise InputError(f"{location}: the message is over {MAX_LINE_CHARACTERS:,} bytes")
    except READ_ERRORS as error:
        raise InputError(f"cannot read {file}: {error}") from error
    if format_suffix(file) in _MBOX_SUFFIXES and raw.strip() and not is_mbox:
        raise InputError(f"{file} does not start as an mbox does, with a line `From SENDER DATE`")
    # A mail program leaves an empty file for an empty folder.
    if raw.strip() or _holds_one_message(file):
        yield location, bytes(raw)


def _holds_one_message(file: Path) -> bool:
    return file.suffix.lower() == ".eml" or file.parent.name in _MAILDIR_PARTS


def mailbox_and_folder(parts: Sequence[str], root: str) -> tuple[str, str]:
    """Read OWNER/FOLDER/... off the path to a message's folder or to its mbox, from `root` down."""
    names = [_MBOX_SUFFIX.sub("", part) for part in parts if part != "mbox"]
    if in_maildir := bool(names) and names[-1] in _MAILDIR_PARTS:
        names.pop()
    # CMU's archive unpacks to maildir/OWNER/FOLDER, and a home folder has OWNER/Maildir/.FOLDER.
    if "maildir" in names[:-2] and not in_maildir:
        names = names[names.index("maildir") + 1 :]
    names = [name for name in names if name.lower() != "maildir"]
    if not names or names[0].startswith("."):
        names.insert(0, root)
    return names[0], "/".join(name.lstrip(".") for name in names[1:]) or "inbox"


def is_sent(folder: str) -> bool:
    return any(_SENT.fullmatch(folded(name).strip("' ")) for name in re.split(r"[/\\.,]", folder))


def is_folder_name(mailbox: str) -> bool:
    return folded(mailbox) in _USUAL_FOLDERS or bool(_SENT.fullmatch(folded(mailbox)))

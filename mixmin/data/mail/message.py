"""One raw message. Nothing about any other message is known here."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from email import message_from_bytes
from email.errors import HeaderParseError
from email.header import decode_header
from email.message import Message
from typing import Any

from mixmin.data.mail.markup import enriched_text, html_text
from mixmin.data.mail.quotes import strip_quotes
from mixmin.errors import InputError

_HEADER_LINE = re.compile(rb"([!-9;-~]{1,78})[ \t]*:")
_KNOWN_HEADER = re.compile(
    rb"^(from|message-id|received|return-path|delivered-to|mime-version|content-type|date|subject)[ \t]*:",
    re.IGNORECASE | re.MULTILINE,
)
_DISPLAY_NAME = re.compile(r'"[^"]*"(?!@)|\([^()]*\)')
_ADDRESS_FORMS = (
    re.compile(r"<([^<>]*@[^<>]*)>"),
    re.compile(r'((?:"[^"]*"|[^\s<>,;:\[\]"]+)@[^\s<>,;\[\]"]+)'),
)
_LONGEST_HEAD = 2**14
_LONGEST_HEADER = 1000
# Windows-1252 has letters where these have none, and programs that declare these write it.
_UNDERSTATED_CHARSETS = frozenset({"us-ascii", "ascii", "ansi_x3.4-1968", "iso-8859-1", "latin1", "latin-1"})
_TO_TEXT: dict[str, Callable[[str], str]] = {
    "text/plain": str,
    "text/html": html_text,
    "text/enriched": enriched_text,
}


class _Part(Message):
    def get_boundary(self, failobj: Any = None) -> Any:
        """The library unquotes it twice, and so takes the brackets off boundary="<<7>>"."""
        boundary = self.get_param("boundary")
        return boundary.rstrip() if isinstance(boundary, str) else super().get_boundary(failobj)


def has_headers(raw: bytes) -> bool:
    head = _trimmed(raw[:_LONGEST_HEAD]).partition(b"\n\n")[0]
    # Sent: is how Outlook quotes a message, and no real header.
    quoted = b"\nSent:" in head and b"message-id:" not in head.lower()
    return bool(_HEADER_LINE.match(head) and _KNOWN_HEADER.search(head)) and not quoted


def read_message(raw: bytes) -> dict[str, str]:
    """The sender's own words as `text`, and the headers that say whose it is and where it was kept."""
    try:
        whole = _refolded(_trimmed(raw)) if has_headers(raw) else b"\n" + raw
        message = message_from_bytes(whole, _Part)
        text = "\n\n".join(filter(None, map(strip_quotes, _bodies(message))))
    except RecursionError:
        raise InputError("the message's parts are nested too deeply") from None
    headers = {name.lower(): value for name, value in reversed(list(message.raw_items()))}
    return {
        "text": text,
        "sender": address(headers.get("from", "")),
        "subject": _header_text(headers.get("subject", "")),
        "date": _header_text(headers.get("date", "")),
        "labels": _header_text(headers.get("x-gmail-labels") or headers.get("x-folder", "")),
    }


def address(header: str) -> str:
    """The first address in lower case, or the name where there is none. `email.utils` drops odd ones."""
    header = " ".join(header[:_LONGEST_HEADER].split())
    for written in (_DISPLAY_NAME.sub("", header), _header_text(header)):
        for form in _ADDRESS_FORMS:
            if match := form.search(written):
                return _header_text(match[1]).strip("' ").lower()
    return _header_text(header).strip("\"'<> ").lower()


def _trimmed(raw: bytes) -> bytes:
    raw = raw.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").lstrip()
    return raw.partition(b"\n")[2] if raw.startswith(b"From ") and not _HEADER_LINE.match(raw) else raw


def _refolded(raw: bytes) -> bytes:
    """Fold a header's stray second line back in. The parser would take it, and all below, for the body."""
    head, blank, body = raw.partition(b"\n\n")
    lines = head.split(b"\n")
    headers = [_HEADER_LINE.match(line) for line in lines]
    last = max((index for index, header in enumerate(headers) if header), default=0)
    for index, header in enumerate(headers[: last + 1]):
        line = lines[index]
        lines[index] = header[1] + b":" + line[header.end() :] if header else b" " + line
    return b"\n".join(lines) + blank + body


def _bodies(part: Message) -> Iterator[str]:
    """The text parts, without attachments and enclosed messages."""
    kind = part.get_content_type()
    if kind.startswith("message/") or part.get_content_disposition() == "attachment":
        return
    if part.is_multipart():
        children = [child for child in part.get_payload() if isinstance(child, Message)]
        if kind == "multipart/alternative":
            children.sort(key=lambda child: child.get_content_type() != "text/plain")
            versions = (list(_bodies(child)) for child in children)
            yield from next((version for version in versions if any(map(str.strip, version))), [])
        else:
            for child in children:
                yield from _bodies(child)
    elif kind in _TO_TEXT and not part.get_filename():
        content = part.get_payload(decode=True)
        body = _decoded(content if isinstance(content, bytes) else b"", part.get_content_charset())
        is_html = body.lstrip()[:14].lower().startswith(("<html", "<!doctype html"))
        yield _TO_TEXT["text/html" if is_html else kind](body)
    elif kind.startswith("multipart/"):
        raise InputError("the message has MIME parts, and the boundary between them is missing")


def _decoded(content: bytes, charset: str | None) -> str:
    """Bytes past ASCII are seldom valid UTF-8 by chance, and a declared charset is often wrong."""
    declared = [] if charset is None or charset in _UNDERSTATED_CHARSETS else [charset]
    for encoding in [*declared, "utf-8"] if content.isascii() else ["utf-8", *declared]:
        with suppress(ValueError, LookupError):
            return content.decode(encoding)
    return content.decode(
        "utf-8" if charset == "utf-8" and b"\xc3" in content else "cp1252", errors="replace"
    )


def _header_text(header: str) -> str:
    header = _decoded(" ".join(header[:_LONGEST_HEADER].split()).encode(errors="surrogateescape"), None)
    if "=?" in header:
        with suppress(HeaderParseError):
            words = decode_header(header)
            return "".join(
                word if isinstance(word, str) else _decoded(word, charset) for word, charset in words
            )
    return header

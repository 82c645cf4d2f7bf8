"""Quotes as version 0.1.0 cut them. A stage that it charged is reused only on the very same text, so
nothing here may change."""

from __future__ import annotations

import re
from html.parser import HTMLParser

_QUOTED = re.compile(r"[ \t]*>")
_RULE = re.compile(r"[\s_=-]*")
_BANNER = re.compile(
    r"-{2} ?(original (message|appointment)|forwarded (by|message)|inline attachment follows|reply message"
    r"|ursprüngliche nachricht|weitergeleitete nachricht|message d.origine|message transféré|mensaje original"
    r"|mensaje reenviado)|^\s*(begin forwarded message:|original message\s*$)|_ ?(reply|forward) separator",
    re.IGNORECASE,
)
_ATTRIBUTION_START = re.compile(r"\s*(on|at|am|le|el|il|op|em|in a message dated) .*\d", re.IGNORECASE)
_ATTRIBUTION_END = re.compile(
    r"\b(wrote|writes|a écrit|escribió|ha scritto|escreveu|(schrieb|schreef)\b.{0,200}) ?:\s*$", re.IGNORECASE
)
_GROUPWISE = re.compile(r"\s*>>> .*\d:\d\d.* >>>\s*$")
_HEADER = re.compile(
    r"\s*\*?(from|sent|sent by|date|to|cc|subject|von|gesendet|an|betreff"
    r"|de|envoyé|à|objet|enviado|para|asunto) ?:",
    re.IGNORECASE,
)
# Lotus Notes names the earlier sender and the time on lines of their own, above To:.
_TIME_STAMP = re.compile(r"\d\d?/\d\d?/\d{2,4},? +\d\d?:\d\d")
_FIRST_HEADERS = frozenset({"from", "von", "de"})
_LONGEST_MARKER = 400
_BLOCK_LINES = 12

_LINE_TAGS = frozenset({"br", "div", "tr", "li", "hr"})
_PARAGRAPH_TAGS = frozenset({"p", "table", "ul", "ol", "pre", "h1", "h2", "h3", "h4", "h5", "h6"})
_HIDDEN_TAGS = frozenset({"script", "style", "title", "blockquote"})
_QUOTE_CLASSES = frozenset({"gmail_quote", "yahoo_quoted", "moz-cite-prefix", "moz-forward-container"})


def strip_quotes(body: str) -> str:
    """Drop lines marked with >, and everything from the first sign of an earlier message."""
    lines = [line.rstrip() for line in body.splitlines()]
    kept: list[str] = []
    for index, line in enumerate(lines):
        start = line[:_LONGEST_MARKER]
        if _GROUPWISE.match(start):
            break
        if _QUOTED.match(start):
            continue
        if banner := _BANNER.search(start):
            kept.append(start[: banner.start()].rstrip("-_ "))
            break
        if _starts_header_block(lines, index):
            del kept[_lead_in(kept, start) :]
            break
        if _ATTRIBUTION_END.search(start):
            wrapped = (
                bool(kept) and not _ATTRIBUTION_START.match(start) and _ATTRIBUTION_START.match(kept[-1])
            )
            marked = _QUOTED.match(next(filter(None, lines[index + 1 : index + _BLOCK_LINES]), ""))
            if wrapped or marked or "@" in start or _ATTRIBUTION_START.match(start):
                del kept[len(kept) - bool(wrapped) :]
                # Where the quote is marked, the answers between and below its lines are the sender's own.
                if marked:
                    continue
                break
        kept.append(line)
    while kept and _RULE.fullmatch(kept[-1]):
        kept.pop()
    return re.sub(r"\n{3,}", "\n\n", "\n".join(kept)).strip()


def _starts_header_block(lines: list[str], index: int) -> bool:
    if not (first := _HEADER.match(lines[index])):
        return False
    names = {
        match[1].lower() for line in lines[index : index + _BLOCK_LINES] if (match := _HEADER.match(line))
    }
    if first[1].lower() in _FIRST_HEADERS:
        stamped = _TIME_STAMP.search(lines[index][:_LONGEST_MARKER])
        return len(names) >= 3 or bool(stamped or names & {"sent", "subject"})
    above = lines[max(0, index - 5) : index]
    return (
        {"to", "subject"} <= names
        or {"to", "cc"} <= names
        or (first[1].lower() == "to" and any(map(_TIME_STAMP.search, above)))
    )


def _lead_in(kept: list[str], first_header: str) -> int:
    """Where the lines begin that introduce a block of headers."""
    if first_header.lstrip().lower().startswith("from"):
        return len(kept)
    for index in reversed(range(max(0, len(kept) - 6), len(kept))):
        if _TIME_STAMP.search(kept[index]):
            name_is_above = _TIME_STAMP.match(kept[index].lstrip())
            return max(0, index - 1) if name_is_above else index
    return len(kept)


def html_text(html: str) -> str:
    """The text that a reader would see, without the parts that are marked as quotes."""
    parser = _TextOfHtml()
    # Word writes <![if ...]>, on some forms of which the parser gives up.
    parser.feed(html.replace("<![", "<!"))
    parser.close()
    return "\n".join(" ".join(line.split()) for line in "".join(parser.pieces).split("\n"))


class _TextOfHtml(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._hiding_tag = ""
        self._hiding_depth = 0
        self._preformatted = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if self._hiding_depth:
            self._hiding_depth += tag == self._hiding_tag
        elif tag in _HIDDEN_TAGS or _QUOTE_CLASSES.intersection((dict(attrs).get("class") or "").split()):
            self._hiding_tag, self._hiding_depth = tag, 1
            # The mark lets an attribution above a quote be told from one that starts an unmarked quote.
            self.pieces.append("\n>\n" if tag == "blockquote" else "")
        else:
            self._preformatted |= tag == "pre"
            self._separate(tag)

    def handle_endtag(self, tag: str) -> None:
        if self._hiding_depth:
            self._hiding_depth -= tag == self._hiding_tag
        elif tag != "br":
            self._preformatted &= tag != "pre"
            self._separate(tag)

    def handle_data(self, data: str) -> None:
        if not self._hiding_depth and (data.strip() or not self._at_line_start()):
            self.pieces.append(data if self._preformatted else re.sub(r"\s+", " ", data))

    def _separate(self, tag: str) -> None:
        if tag in _PARAGRAPH_TAGS:
            self.pieces.append("\n\n")
        elif tag == "br" or (tag in _LINE_TAGS and not self._at_line_start()):
            self.pieces.append("\n")
        elif tag in ("td", "th") and not self._at_line_start():
            self.pieces.append(" ")

    def _at_line_start(self) -> bool:
        return not self.pieces or self.pieces[-1].endswith("\n")

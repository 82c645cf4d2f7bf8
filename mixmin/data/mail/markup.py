"""The text that a reader would see of an HTML or enriched body, with a > in place of each quote."""

from __future__ import annotations

import re
from collections.abc import Mapping

from lxml import etree

_LINE_TAGS = frozenset({"br", "div", "tr", "li", "hr"})
_PARAGRAPH_TAGS = frozenset({"p", "table", "ul", "ol", "pre", "h1", "h2", "h3", "h4", "h5", "h6"})
_QUOTE_TAGS = frozenset({"blockquote", "excerpt"})
_HIDDEN_TAGS = frozenset({"script", "style", "title"})
_QUOTE_CLASSES = frozenset({"yahoo_quoted", "protonmail_quote", "moz-forward-container", "gmail_attr"})


def html_text(html: str) -> str:
    # The standard library's parser takes quadratic time over tags that never close.
    parser = etree.HTMLParser(target=_TextOfHtml(), encoding="utf-8", huge_tree=True)
    text: str = etree.fromstring(html.encode(errors="replace") or b" ", parser)
    return "\n".join(" ".join(line.split()) for line in text.split("\n"))


def enriched_text(body: str) -> str:
    """RFC 1896: << is a <, a lone line break is a space, and <param> holds a command's settings."""
    html = body.replace("\r\n", "\n").replace("&", "&amp;").replace("<<", "&lt;")
    html = re.sub(r"<(/?)param>", r"<\1style>", html, flags=re.IGNORECASE)
    return html_text(re.sub(r"(?<=\n)\n", "<br>", html))


class _TextOfHtml:
    """A target for lxml's parser, which ends every element that it starts."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._depth = self._hidden_depth = self._preformatted = 0
        self._gmail_quote: tuple[int, int] | None = None
        """The depth at which Gmail's quote began, and the number of pieces before it."""

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        self._depth += 1
        classes = attributes.get("class", "").split()
        if self._hidden_depth:
            return
        if tag in _QUOTE_TAGS:
            # The mark lets an attribution above a quote be told from one that starts an unmarked quote.
            self._pieces.append("\n>\n")
            self._hidden_depth, self._gmail_quote = self._depth, None
        elif tag in _HIDDEN_TAGS or _QUOTE_CLASSES.intersection(classes):
            self._hidden_depth = self._depth
        else:
            if "gmail_quote" in classes:
                self._gmail_quote = self._gmail_quote or (self._depth, len(self._pieces))
            self._preformatted += tag == "pre"
            self._separate(tag)

    def end(self, tag: str) -> None:
        if self._hidden_depth == self._depth:
            self._hidden_depth = 0
        elif not self._hidden_depth and tag != "br":
            self._preformatted -= tag == "pre"
            # With a blockquote in it, the rest is the sender's answers. Without, it is a forwarded message.
            if self._gmail_quote and self._gmail_quote[0] == self._depth:
                del self._pieces[self._gmail_quote[1] :]
                self._gmail_quote = None
            self._separate(tag)
        self._depth -= 1

    def data(self, data: str) -> None:
        if not self._hidden_depth and (data.strip() or not self._at_line_start()):
            self._pieces.append(data if self._preformatted else re.sub(r"\s+", " ", data))

    def close(self) -> str:
        return "".join(self._pieces)

    def _separate(self, tag: str) -> None:
        if tag in _PARAGRAPH_TAGS:
            self._pieces.append("\n\n")
        elif tag == "br" or (tag in _LINE_TAGS and not self._at_line_start()):
            self._pieces.append("\n")
        elif tag in ("td", "th") and not self._at_line_start():
            self._pieces.append(" ")

    def _at_line_start(self) -> bool:
        return not self._pieces or self._pieces[-1].endswith("\n")

"""Removing what someone else wrote. Left in, it would be protected as the wrong person's text."""

from __future__ import annotations

import re

from mixmin.data.mail.introductions import QUOTED, introduction_at

_RULE = re.compile(r"[\s_=|+-]*")
# These also draw tables and lists, so they mark a quote only right below an introduction.
_OTHER_MARK = re.compile(r"\s*([|:#%}\]])")
_LINES_ABOVE_A_QUOTE = 3
_NARROWEST_WRAP, _LONGEST_OVERFLOW = 70, 24


def strip_quotes(body: str) -> str:
    """Drop quoted lines and what introduces them, and everything below the start of an unmarked quote."""
    lines = [line.rstrip() for line in body.splitlines()]
    kept: list[str] = []
    marks: tuple[str, ...] = ()
    index = 0
    while index < len(lines):
        line = lines[index]
        if found := introduction_at(lines, index):
            del kept[max(0, len(kept) - found.lines_above) :]
            kept += filter(None, [found.before])
            index = found.stop
            below = next(filter(None, lines[index : index + _LINES_ABOVE_A_QUOTE + 1]), "")
            # Where the quote is marked, the answers between and below its lines are the sender's own.
            if found.is_attribution and (mark := _OTHER_MARK.match(below)):
                marks = (mark[1],)
            elif not _marked_quote_follows(lines, index, below) and not introduction_at(lines, index):
                break
            continue
        if not (QUOTED.match(line) or line.lstrip().startswith(marks) or _is_overflow(lines, index)):
            kept.append(line.removeprefix(">"))
        index += 1
    while kept and _RULE.fullmatch(kept[-1]):
        kept.pop()
    return re.sub(r"\n{3,}", "\n\n", "\n".join(kept)).strip()


def _marked_quote_follows(lines: list[str], index: int, below: str) -> bool:
    """Directly, or after a note such as [snip]."""
    if re.fullmatch(r"\s*([\[<(].{0,40}[]>)]|\.{3,})", below):
        return any(map(QUOTED.match, lines[index : index + 2 * _LINES_ABOVE_A_QUOTE]))
    return bool(QUOTED.match(below))


def _is_overflow(lines: list[str], index: int) -> bool:
    """Some programs wrap a quoted line that has grown too long, and put no mark on its last words."""
    line, above = lines[index], lines[index - 1] if index else ""
    if not (line and QUOTED.match(above)) or len(above) + len(line.split()[0]) < _NARROWEST_WRAP:
        return False
    quote_goes_on = index + 1 < len(lines) and bool(QUOTED.match(lines[index + 1]))
    mid_sentence = not above.endswith((".", "?", "!"))
    return mid_sentence and (quote_goes_on or (len(line) <= _LONGEST_OVERFLOW and line[0].islower()))

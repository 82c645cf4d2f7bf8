"""How often a reply keeps words of the message that it answers, and how many of its own it loses.

It takes mail with whole threads, a file to a message, such as easy_ham_2 of the SpamAssassin public corpus.
No labels are needed: a run of six words that is also in the answered message is taken to be from there.

Libraries were measured by passing them to `rates`. Of easy_ham_2's 529 replies and 4,191 own lines, mixmin
leaves others' words in 17 and loses 161; email-reply-parser 44 and 443; quotequail 254 and 1,702; and
mail-parser-reply 425 and 438. They are made for replies above the quote, which few are on mailing lists.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from email import message_from_bytes
from pathlib import Path

from experiments.harness.results import Row, study_parser, write_results
from mixmin.data.mail.message import address
from mixmin.data.mail.quotes import strip_quotes
from mixmin.errors import InputError

_RUN = 6
# What this many senders write is a list's footer, and nobody's own.
_SENDERS_OF_A_FOOTER = 8
_NOT_PROSE = re.compile(r"^\s*\w{0,12}>|@|wrote|writes|http|^\s*[\w-]+:|:\s*$")


@dataclass(frozen=True)
class Mail:
    sender: str
    parent: str
    body: str

    @property
    def prose(self) -> list[str]:
        return [line for line in self.body.splitlines() if not _NOT_PROSE.search(line)]


def main(argv: list[str]) -> None:
    parser = study_parser("quotes", __doc__)
    parser.add_argument("folder", type=Path, help="the messages")
    options = parser.parse_args(argv)
    row = rates(read_threads(options.folder), strip_quotes)
    print(row, write_results("quotes", options, {"rows": [row]}), sep="\n")


def read_threads(folder: Path) -> dict[str, Mail]:
    """The plain-text messages, by their ids."""
    found = {}
    for file in sorted(path for path in folder.glob("*") if path.is_file()):
        message = message_from_bytes(file.read_bytes())
        body = message.get_payload(decode=True)
        if message.get_content_type() == "text/plain" and isinstance(body, bytes):
            ids = re.findall(r"<[^<>]*>", f"{message['in-reply-to']} {message['references']}")
            sender, parent = address(str(message["from"])), ids[-1] if ids else ""
            found[str(message["message-id"]).strip()] = Mail(sender, parent, body.decode("latin-1"))
    return found


def rates(mails: dict[str, Mail], strip: Callable[[str], str]) -> Row:
    by_sender: dict[str, set[str]] = {}
    for mail in mails.values():
        by_sender.setdefault(mail.sender, set()).update(*map(_runs, mail.prose))
    senders = Counter(run for runs in by_sender.values() for run in runs)
    footers = {run for run, count in senders.items() if count >= _SENDERS_OF_A_FOOTER}
    counts: Counter[str] = Counter()
    for mail in mails.values():
        parent = mails.get(mail.parent)
        if parent is None or parent.sender == mail.sender:
            continue
        theirs = {run for line in parent.prose for run in _runs(line)} - footers
        if not theirs & _runs(mail.body):
            continue
        kept = _runs(strip(mail.body))
        earlier = footers.union(*(_runs(one.body) for one in _ancestors(mail, mails)))
        own = [runs for runs in map(_runs, mail.prose) if runs and not runs & earlier]
        counts.update(replies=1, keep_theirs=int(bool(theirs & kept)), own_lines=len(own))
        counts.update(own_lines_lost=sum(not runs & kept for runs in own))
    if not counts:
        raise InputError("no message quotes another one that is in the folder")
    return dict(counts)


def _ancestors(mail: Mail, mails: dict[str, Mail]) -> Iterator[Mail]:
    seen = set()
    while mail.parent in mails and mail.parent not in seen:
        seen.add(mail.parent)
        yield (mail := mails[mail.parent])


def _runs(text: str) -> set[str]:
    words = re.findall(r"[^\W\d_]+", text.casefold())
    return {" ".join(words[start : start + _RUN]) for start in range(len(words) - _RUN + 1)}

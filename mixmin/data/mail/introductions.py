"""How mail programs introduce an earlier message: by a banner, by its headers, or by an attribution."""

from __future__ import annotations

import re
from dataclasses import dataclass

# ">From" is how an mbox escapes the sender's own line, and "Ann>" is a quote with its writer's name.
QUOTED = re.compile(r"(?!>From [^:]*$)\s*(>|\w{1,12}>( |$))")

_LONGEST_LINE = 400
_BLOCK_LINES = 12
_ATTRIBUTION_LINES = 3

_BANNER = re.compile(
    r"-{2} ?(original (message|appointment)|forwarded (by|message)|inline attachment follows|reply message"
    r"|(ursprüngliche|weitergeleitete|original)[ -]nachricht|message (d.origine|original|transféré|transmis)"
    r"|mensaje (original|reenviado)|mensagem (original|encaminhada)|messaggio (originale|inoltrato)"
    r"|(oorspronkelijk|doorgestuurd) bericht|(oprindelig|videresendt) meddelelse|opprinnelig melding"
    r"|(ursprungligt|vidarebefordrat) meddelande|alkuperäinen viesti|wiadomość oryginalna|původní zpráva"
    r"|(исходное|пересылаемое) сообщение|原始邮件|元のメッセージ|원본 메시지) ?(-|$|on |from |.{0,80}\d)"
    r"|^[\s*-]*(begin forwarded (message|text)|original message( follows)?[\s:*-]*$)"
    r"|_ ?(reply|forward) separator"
    r"|^\s*>>> .*\d:\d\d.* >>>$",
    re.IGNORECASE,
)

_HEADER_NAMES = {
    "from": "from|von|de|da|van|fra|från|od|от|від|lähettäjä|feladó|kimden|από|发件人|寄件者"
    "|差出人|보낸 사람",
    "sent": "sent|sent by|gesendet|envoyé|enviado|enviado el|enviada em|inviato|verzonden|sendt|skickat"
    "|wysłano|odesláno|отправлено|lähetetty|elküldve|gönderildi|发送时间|送信日時|보낸 날짜",
    "date": "date|datum|fecha|data|dato|дата|tarih|日期|日付",
    "to": "to|an|à|a|para|aan|til|till|do|komu|кому|vastaanottaja|címzett|kime|προς"
    "|收件人|收件者|宛先|받는 사람",
    "cc": "cc|kopie|kopi|kopia|dw|копия|抄送",
    "subject": "subject|subj|betreff|objet|sujet|asunto|assunto|oggetto|onderwerp|emne|ämne|temat"
    "|předmět|тема|aihe|tárgy|konu|θέμα|主题|主旨|件名|제목",
}
_NAMED = "|".join(f"(?P<{header}>{names})" for header, names in _HEADER_NAMES.items())
# Lotus Notes sets the headers in a second column, or in a box, beside the sender and the time.
_HEADER = re.compile(rf"(?:^\s?|\s\s|\t|\| ?)\*?(?:{_NAMED})\s?[:：]", re.IGNORECASE)
_ANY_HEADER = re.compile(r"\s*\*?[^\W\d][\w -]{0,20}[:：]")
_ADDRESS = re.compile(r"\w@\w")
_CLOCK = r"\d\d?:\d\d"
_TIME_STAMP = re.compile(rf"\d\d?[/.]\d\d?[/.]\d{{2,4}},? +{_CLOCK}")
# The whole line, so that a sentence with a time in it is none.
_SENDER_AND_TIME = re.compile(
    rf"\s*(?P<sender>\S.* on |from: .*|\S+@.*|)\s*{_TIME_STAMP.pattern}(:\d\d)? ?([ap]m)?( [a-z]{{2,4}}\d?)?",
    re.IGNORECASE,
)
_YEAR_AND_TIME = re.compile(rf"(19|20)\d\d.*{_CLOCK}")

_OPENING = re.compile(
    r"[\s*-]*(on|at|am|le|el|il|op|em|den|på|w dniu|dne|once upon a time,|in (a message|article|message))\b"
    r"(?=.*(\d:\d\d|\d{4}|\d[/.]\d|@|\b(mon|tues|wednes|thurs|fri|satur|sun)day\b))",
    re.IGNORECASE,
)
_REPLY_BEFORE = re.compile(
    r".*\S\s+(?=(On|Am|Le|El|Il|Op|Em|Den) (\d|[^\W\d]{2,9}\.?,? \d|[^\W\d]{2,9}\.?, [^\W\d]{3,9}\.? \d))"
)
_VERB = re.compile(
    r"\b(?<!\bI )(?<!\bwe )(wrote|writes|a écrit|escribió|ha scritto|escreveu|kirjoitti"
    r"|napisał\S*|pisze|napsal\S*|написал\S*|пишет"
    r"|(schrieb|schreef|skrev|wrote (in message|on|at))\b.*?)\s?(:|:?\s*-{2,}|\.{3})$|写道[:：]$",
    re.IGNORECASE,
)
_NAME = re.compile(r"[\s*-]*(you |([\"'(]?[^\W\da-z]\S* |(van|von|de|der) ){1,5})")
_WITHOUT_VERB = re.compile(
    r"\s*(\d{4}[-/年].*<\S+@\S+>.{0,2}|\* .*\S@\S.*\d.*|(quoting|zitat von|citando) .*\S@\S.*):"
    r"|.*\S@\S.* wrote in message( news:\S+)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Introduction:
    stop: int
    """The index of the first line below it."""
    lines_above: int = 0
    """How many lines it has above the one at which it was found."""
    before: str = ""
    """The sender's own words on its first line."""
    is_attribution: bool = False


def introduction_at(lines: list[str], index: int) -> Introduction | None:
    if index >= len(lines) or not (line := lines[index][:_LONGEST_LINE]):
        return None
    if (banner := _BANNER.search(line)) and not QUOTED.match(line[: banner.start()]):
        return Introduction(index + 1, before=line[: banner.start()].rstrip("-_ "))
    if QUOTED.match(line):
        return None
    block = [line[:_LONGEST_LINE] for line in lines[index : index + _BLOCK_LINES]]
    if _starts_headers(block, above := [line[:_LONGEST_LINE] for line in lines[max(0, index - 6) : index]]):
        last = max(at for at, line in enumerate(block) if not at or _HEADER.search(line))
        return Introduction(index + last + 1, _lines_above_headers(above, line))
    if (reply := _REPLY_BEFORE.match(line)) and not _OPENING.match(line):
        rest = [line[reply.end() :], *block[1:]]
        if _OPENING.match(rest[0]) and (length := _attribution_length(rest)):
            return Introduction(index + length, before=reply[0].rstrip(), is_attribution=True)
    if length := _attribution_length(block):
        return Introduction(index + length, is_attribution=True)
    return None


def _starts_headers(block: list[str], above: list[str]) -> bool:
    if not (first := _HEADER.search(block[0])):
        # In a language that is not listed, the shape tells: a sender, a time, and two headers more.
        shaped = len(block) >= 4 and all(map(_ANY_HEADER.match, block[:4]))
        return shaped and bool(_ADDRESS.search(block[0]) and any(map(_YEAR_AND_TIME.search, block[1:4])))
    names = {match.lastgroup for line in block if not QUOTED.match(line) for match in _HEADER.finditer(line)}
    if first.lastgroup == "from":
        # A notice in the sender's own words may have a From and a Date too, but seldom a time of day.
        is_dated = "date" in names and (
            _ADDRESS.search(block[0]) or any(map(_YEAR_AND_TIME.search, block[1:3]))
        )
        return len(names) >= 3 or bool(
            _TIME_STAMP.search(block[0]) or names & {"sent", "subject"} or is_dated
        )
    if {"to", "subject"} <= names or {"to", "cc"} <= names:
        return True
    return first.lastgroup in ("to", "cc", "subject") and any(map(_SENDER_AND_TIME.fullmatch, above))


def _lines_above_headers(above: list[str], first: str) -> int:
    """Lotus Notes names the earlier sender and the time above To:, or starts its left column there."""
    header = _HEADER.search(first)
    if header is None or header.lastgroup == "from":
        return 0
    if first[: header.start()].strip():
        return next((at for at, line in enumerate(reversed(above)) if line[:1] not in (" ", "\t", "|")), 0)
    for distance, line in enumerate(reversed(above), start=1):
        if stamp := _SENDER_AND_TIME.fullmatch(line):
            return distance + (not stamp["sender"])
    return 0


def _attribution_length(block: list[str]) -> int:
    """The number of lines of an "On DATE, NAME wrote:" that starts the block, or 0."""
    first = block[0]
    # A sentence of the sender's above an attribution must not be taken for its first line.
    may_wrap = bool(_OPENING.match(first) or _ADDRESS.search(first) or re.match(r"\s*-{2,} ?\w", first))
    for length in range(1, min(_ATTRIBUTION_LINES, len(block)) + 1):
        text = " ".join(block[:length])
        if _WITHOUT_VERB.fullmatch(text):
            return length + "".join(block[length : length + 1]).startswith("news:")
        verb = _VERB.search(text)
        if verb and (may_wrap or _NAME.fullmatch(text[: verb.start()])):
            return length
        below = next(filter(None, block[length:]), "")
        # Any verb will do where a marked quote follows.
        if QUOTED.match(below) and text.endswith(":") and (verb or may_wrap):
            return length
        if not may_wrap or block[length : length + 1] != [below] or QUOTED.match(below):
            break
        if re.search(r"\w{3}[.?!]$", text) or _OPENING.match(below):
            break
    return 0

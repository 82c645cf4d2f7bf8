"""Chats: their turns as files hold them, and their text under a tokenizer's chat template."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from mixmin.data.cells import folded
from mixmin.data.documents.plain import document_text
from mixmin.errors import InputError, explained

USER, ASSISTANT = "user", "assistant"
MAX_CHARACTERS = 2**20

PLAIN_TEMPLATE = (
    "{{ bos_token or eos_token }}"
    "{% for turn in messages %}{{ turn.role + ':\\n' + turn.content }}"
    "{{ eos_token if turn.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt else '' }}"
)
"""For a tokenizer that has none."""

# ShareGPT's files say `from` and `value`, and call the two sides human and gpt.
_ROLES = {name: name for name in ("system", "developer", USER, ASSISTANT, "tool")} | {
    "human": USER,
    "gpt": ASSISTANT,
    "model": ASSISTANT,
}
_PLACEHOLDER = re.compile("\0(\\d+)\0")
# Some templates print today's date, and a document's tokens must not change overnight.
_TODAY = date(2025, 1, 1)


class Turn(NamedTuple):
    role: str
    content: str


class Context(Turn):
    """An answer with `weight: 0`. The model reads it, and does not learn it."""


def is_answer(turn: Turn) -> bool:
    return turn.role == ASSISTANT and not isinstance(turn, Context)


Turns = tuple[Turn, ...]


def read_turns(cell: object) -> Turns | None:
    """A list of messages, or the same as JSON in a table's cell. None where the cell is plain text."""
    if isinstance(cell, str) and re.match(r"\s*\[\s*[{\]]", cell):
        with explained("this looks like a list of messages, and is not JSON"):
            # pandas writes Python's quotes.
            cell = (ast.literal_eval if re.match(r"\s*\[\s*\{\s*'", cell) else json.loads)(cell)
    if not isinstance(cell, list):
        return None
    return _filled(tuple(map(_turn, cell)))


def as_turns(cell: object, role: str) -> Turns:
    """A prompt or an answer: its text as one turn, or its list of messages."""
    return _filled(tuple(map(_turn, cell)) if isinstance(cell, list) else (Turn(role, document_text(cell)),))


def _filled(turns: Turns) -> Turns:
    if sum(len(turn.content) for turn in turns) > MAX_CHARACTERS:
        raise InputError(f"a chat may have {MAX_CHARACTERS:,} characters; split this one")
    return tuple(turn for turn in turns if turn.content)


def up_to_last_answer(turns: Turns) -> Turns:
    return turns[: max((at + 1 for at, turn in enumerate(turns) if is_answer(turn)), default=0)]


def _turn(message: object) -> Turn:
    keys = {folded(key): value for key, value in message.items()} if isinstance(message, dict) else {}
    role = keys.get("role") or keys.get("from")
    if role is None or keys.keys().isdisjoint(("content", "value")):
        raise InputError(f"each message needs a role and a content, and one is {message!r:.60}")
    if folded(role) not in _ROLES:
        raise InputError(f"the role {role!r:.40} is not system, user, assistant or tool")
    if call := next((name for name in ("tool_calls", "function_call") if keys.get(folded(name))), None):
        raise InputError(f"a message's {call} cannot be read; write the call into its content")
    if (weight := keys.get("weight")) not in (None, 0, 1):
        raise InputError(f"a message's weight is 0 or 1, not {weight!r:.40}")
    content = keys["value"] if keys.get("content") is None and "value" in keys else keys["content"]
    parts = map(_text_part, content) if isinstance(content, list) else [content]
    kind = Context if weight == 0 and _ROLES[folded(role)] == ASSISTANT else Turn
    return kind(_ROLES[folded(role)], "\n".join(map(document_text, parts)))


def _text_part(part: object) -> object:
    if not isinstance(part, dict) or part.get("type") not in ("text", "input_text", "output_text"):
        raise InputError(f"a message can hold only text, and one holds {part!r:.60}")
    return part.get("text")


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: Mapping[str, str]
    _layouts: dict[tuple[tuple[str, ...], bool], list[str]] = field(default_factory=dict, compare=False)

    def render(self, turns: Turns, *, ask: bool = False) -> tuple[str, list[tuple[int, int]]]:
        """The text, and where in it each answer is, with the mark that ends it. `ask` opens a new one."""
        layout = self._layout(tuple(turn.role for turn in turns), ask=ask)
        closing = self._layout((USER, ASSISTANT), ask=False)[-1].rstrip()
        expected, spans = layout[0], []
        for index, gap in zip(layout[1::2], layout[2::2], strict=True):
            turn = turns[int(index)]
            spans.append((turn, len(expected), len(expected) + len(turn.content)))
            expected += turn.content + gap
        if (text := self._text(turns, ask=ask)) != expected:
            spans = list(_found_in(text, turns))[::-1]
        return text, [
            (start, stop + len(list(takewhile(bool, map(eq, text[stop : stop + len(closing)], closing)))))
            for turn, start, stop in spans
            if is_answer(turn)
        ]

    def _layout(self, roles: tuple[str, ...], *, ask: bool) -> list[str]:
        """The template's own text, with a turn's number wherever its content goes."""
        if (roles, ask) not in self._layouts:
            turns = tuple(Turn(role, f"\0{index}\0") for index, role in enumerate(roles))
            self._layouts[roles, ask] = _PLACEHOLDER.split(self._text(turns, ask=ask))
        return self._layouts[roles, ask]

    def _text(self, turns: Turns, *, ask: bool) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        roles = ", ".join(turn.role for turn in turns[:8])
        with explained(f"the model's chat template refuses a chat of the roles {roles}"):
            (text,), _ = render_jinja_template(
                [[turn._asdict() for turn in turns]],
                chat_template=self.source,
                add_generation_prompt=ask,
                strftime_now=_TODAY.strftime,
                **self.special_tokens,
            )
        return str(text)


def _found_in(text: str, turns: Turns) -> Iterator[tuple[Turn, int, int]]:
    """For a template that looks at what is said: it may trim it, and drop or respace an answer's thoughts."""
    end = len(text)
    for turn in reversed(turns):
        thoughts, _, said = turn.content.rpartition("</think>")
        if (start := text.rfind(said := said.strip(), 0, end)) < 0:
            if is_answer(turn):
                raise InputError(
                    "the model's chat template rewrites this chat's answer, so it cannot be found"
                )
            continue
        stop, thought = start + len(said), thoughts.removeprefix("<think>").strip()
        opening = text.rfind("<think>", 0, start)
        if (
            thought
            and opening >= 0
            and thought in text[opening:start]
            and text[:start].rstrip().endswith("</think>")
        ):
            start = opening
        yield turn, start, stop
        end = start

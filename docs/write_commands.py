"""Print docs/commands.md, from the commands' own parsers."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator, Sequence
from unittest.mock import patch

import audit.cli
import mixmin.cli
from audit.options import GAMES

_INTRODUCTION = """\
# Commands

<!-- `make reference` writes this page from the commands' parsers. -->

A command that takes `--config` also takes any [config key](config.md) as a flag, such as
`--privacy.epsilon 2`. The exit status is 0 for success, 2 for bad input, and 3 for a refusal on privacy
grounds or a violation that an audit found. `python -m mixmin.STAGE` is the same as `mixmin STAGE`, and
`python -m audit` the same as `mixmin-audit`.
"""


class _Built(Exception):
    """Carries a subcommand's parser out, before the command does anything."""


def _parser(main: Callable[[Sequence[str]], int], name: str) -> argparse.ArgumentParser:
    def parse(parser: argparse.ArgumentParser, argv: object) -> argparse.Namespace:
        if " " in parser.prog:
            raise _Built(parser)
        return argparse.Namespace(name=name)

    with patch.object(argparse.ArgumentParser, "parse_args", parse):
        try:
            main([name])
        except _Built as built:
            return built.args[0]
    raise AssertionError(f"{name} parsed no arguments")


def _lines(parser: argparse.ArgumentParser) -> Iterator[str]:
    summary = parser.description
    yield from (f"## {parser.prog}", "", f"{summary[0].upper()}{summary[1:]}.", "")
    yield from ("| Argument | Meaning |", "| --- | --- |")
    for action in parser._actions[1:]:
        value = action.metavar or (", ".join(action.choices) if action.choices else action.dest.upper())
        words = [*action.option_strings[-1:], *([] if action.nargs == 0 else [value])]
        meaning = (action.help or "").replace("%%", "%").replace("|", r"\|")
        yield f"| `{' '.join(words)}{' ...' if action.nargs in ('+', '*') else ''}` | {meaning} |"
    yield ""


def as_markdown() -> str:
    parsers = [_parser(mixmin.cli.main, name) for name in mixmin.cli.COMMANDS]
    parsers += [_parser(audit.cli.main, game) for game in GAMES]
    return "\n".join([_INTRODUCTION, *(line for parser in parsers for line in _lines(parser))])


if __name__ == "__main__":
    print(as_markdown(), end="")

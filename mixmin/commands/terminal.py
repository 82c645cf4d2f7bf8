"""Subcommands, messages and exit statuses."""

from __future__ import annotations

import argparse
import errno
import logging
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence

from mixmin.commands.allocator import keep_freed_memory
from mixmin.errors import InputError, PrivacyRefusal

BAD_INPUT, REFUSED, INTERRUPTED = 2, 3, 130
_GO_ON = "Run the same command again to go on; a stage that was charged resumes at no further cost."


def choose(
    parser: argparse.ArgumentParser, kind: str, summaries: Mapping[str, str], argv: Sequence[str] | None
) -> tuple[argparse.ArgumentParser, str, list[str]]:
    """The subcommand that comes first in `argv`: an empty parser for it, its name, and its arguments."""
    arguments, width = list(sys.argv[1:] if argv is None else argv), max(map(len, summaries)) + 2
    listed = "".join(f"  {name:<{width}}{summary}\n" for name, summary in summaries.items())
    parser.epilog = f"{kind}s:\n{listed}\n{parser.epilog}"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument(
        "name", choices=summaries, metavar=kind.upper(), help="add --help after it for its options"
    )
    name = parser.parse_args(arguments[:1] or ["--help"]).name
    own = argparse.ArgumentParser(f"{parser.prog} {name}", description=summaries[name], allow_abbrev=False)
    return own, name, arguments[1:]


def exit_status(command: Callable[[], int | None]) -> int:
    """Run `command` with progress on stderr, and turn what users can mend into a message without a
    traceback."""
    keep_freed_memory()
    # A new head is what was asked for, and needs no table of missing weights.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log, handler = logging.getLogger("mixmin"), logging.StreamHandler()
    handler.setFormatter(_Formatter())
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        return command() or 0
    except InputError as error:
        return _fail(BAD_INPUT, f"error: {error}")
    except PrivacyRefusal as refusal:
        return _fail(REFUSED, f"refused: {refusal}")
    except KeyboardInterrupt:
        return _fail(INTERRUPTED, f"\nInterrupted. {_GO_ON}")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        return _fail(BAD_INPUT, f"error: {error}" + (f". Free some space. {_GO_ON}" if full else ""))
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain columns, which survive a pipe and never read a name as markup."""
    cells = [list(header), *([" ".join(str(cell).split()) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_weights(table: dict[str, dict[str, float]]) -> None:
    if os.environ.get("RANK", "0") == "0":
        largest = {
            output: sorted(row.items(), key=lambda pair: -pair[1])[:4] for output, row in table.items()
        }
        rows = [
            (output, ", ".join(f"{name} {weight:.2f}" for name, weight in pairs))
            for output, pairs in largest.items()
        ]
        print_table(("Output", "Largest weights"), rows)


def _fail(status: int, message: str) -> int:
    print(message, file=sys.stderr)
    return status


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()

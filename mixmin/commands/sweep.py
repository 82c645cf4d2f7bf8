from __future__ import annotations

import argparse
import io
import logging
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mixmin.commands.options import add_rerun, parse_with_overrides
from mixmin.commands.terminal import print_table
from mixmin.config.document import as_typed
from mixmin.errors import PrivacyRefusal
from mixmin.progress import log

if TYPE_CHECKING:
    from mixmin.privacy.ledger import Total
    from mixmin.sweep.grid import Candidate


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument(
        "--grid",
        action="extend",
        nargs="+",
        required=True,
        metavar="KEY=A,B",
        help="the values to try for a config key, or a YAML file that gives each key a list",
    )
    parser.add_argument(
        "--on-private",
        action="store_true",
        help="train on the private data, pay for every candidate, and release the best",
    )
    parser.add_argument("--yes", action="store_true", help="pay the price without being asked")
    add_rerun(parser, "go on although the grid or the data has changed, and pay for what is new")
    options, overrides = parse_with_overrides(parser, argv, required=True)
    from mixmin.sweep.grid import candidates_of, read_grid

    candidates = candidates_of(options.config, overrides, read_grid(options.grid))
    with ExitStack() as quiet:
        log.addFilter(news := _news(candidates[0].config.output))
        quiet.callback(log.removeFilter, news)
        if os.environ.get("RANK", "0") != "0":
            quiet.enter_context(redirect_stdout(io.StringIO()))
        if options.on_private:
            winner = _on_private(candidates, yes=options.yes, rerun=options.rerun)
        else:
            winner = _rehearse(candidates)
        chosen = winner.settings | overrides
        flags = (f"--{key} {shlex.quote(as_typed(value))}" for key, value in chosen.items())
        print(f"\nThe best: {' '.join(flags)}")


def _news(output: Path) -> Callable[[logging.LogRecord], bool]:
    """Every candidate repeats what is said of the data, and states a guarantee that is not the sweep's."""
    said: set[str] = set()

    def is_news(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if record.levelno < logging.WARNING and record.funcName != "hold_out":
            return not (message.startswith(str(output)) and "/private/sweep/" in message)
        is_new = message not in said
        said.add(message)
        return is_new

    return is_news


def _rehearse(candidates: Sequence[Candidate]) -> Candidate:
    from mixmin.sweep.rehearsal import rehearse

    result = rehearse(candidates)
    print(
        f"Rehearsed for nothing on {result['distinct_units']:,} public units, made up to "
        f"{candidates[0].config.private.num_units:,}, and judged on {result['judged_units']:,} others.\n"
    )
    best = result["candidates"][result["winner"]]["loss"]
    figures = [
        (f"{one['loss']:.4f}", f"{one['loss'] - best:.4f} ± {one['standard_error']:.4f}")
        for one in result["candidates"]
    ]
    _print_candidates(candidates, ("Loss", "Above the best"), figures)
    return candidates[int(result["winner"])]


def _on_private(candidates: Sequence[Candidate], *, yes: bool, rerun: bool) -> Candidate:
    from mixmin.sweep.price import price_of, with_fixed_shares

    candidates = with_fixed_shares(candidates)
    price, config = price_of(candidates), candidates[0].config
    _print_candidates(candidates, (), [()] * len(candidates))
    if config.not_private_because:
        print(f"\nNOT PRIVATE: {config.not_private_because}.", flush=True)
    else:
        print(
            f"\nThe price: ε = {price.epsilon:g} at δ = {config.privacy.delta:g}, where one run has "
            f"ε = {config.privacy.epsilon:g}. It pays for {len(candidates)} models, {price.num_weights} "
            f"set{'s' * (price.num_weights != 1)} of learned weights and the choice, and is what the "
            "winner's statement will say, besides the ε of any start that was trained on the same data.",
            flush=True,
        )
    from mixmin.sweep.private import sweep_privately

    result = sweep_privately(
        candidates, price, confirm=lambda total: _confirm(config.private.name, total, yes), rerun=rerun
    )
    print(f"\nValidation losses, summed over units, each with noise of ±{result['noise']:.3g}:\n")
    figures = [(f"{total - min(result['totals']):.3g}",) for total in result["totals"]]
    _print_candidates(candidates, ("Above the best",), figures)
    return candidates[int(result["winner"])]


def _confirm(name: str, total: Total, yes: bool) -> None:
    from mixmin.privacy.statement import round_up

    cap = "" if total.lifetime_epsilon is None else f", of a lifetime ε of {total.lifetime_epsilon:g}"
    print(
        f"After it, all runs on {name!r} will total ε = {round_up(total.epsilon):g} "
        f"at δ = {total.delta:g}{cap}.",
        flush=True,
    )
    if yes:
        return
    with suppress(EOFError):
        if sys.stdin and sys.stdin.isatty() and input("Pay that? [y/N] ").strip().casefold() in ("y", "yes"):
            return
    raise PrivacyRefusal("the price was not accepted, and nothing was charged; --yes accepts it")


def _print_candidates(
    candidates: Sequence[Candidate], header: Sequence[str], figures: Sequence[Sequence[str]]
) -> None:
    rows = [(*candidate.cells, *own) for candidate, own in zip(candidates, figures, strict=True)]
    print_table((*candidates[0].settings, *header), rows)

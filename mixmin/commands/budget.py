import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from mixmin.commands.options import parse_with_optional_config
from mixmin.commands.terminal import print_table
from mixmin.errors import InputError, suggest
from mixmin.progress import log
from mixmin.runs.folder import ledger_path, open_ledger


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument(
        "name", nargs="?", help="a data set's private.name; left out, the config's, or else all"
    )
    parser.add_argument(
        "--ledger", type=Path, metavar="FILE", help="the ledger, in place of the config's or the default"
    )
    parser.add_argument(
        "--runs",
        type=int,
        default=1,
        metavar="N",
        help="share what is left among so many further runs (default: 1)",
    )
    config, options = parse_with_optional_config(parser, argv)
    from mixmin.privacy.ledger.file import untrusted_file_system
    from mixmin.privacy.plan import run_epsilon
    from mixmin.privacy.statement import round_up

    if options.runs < 1:
        raise InputError("--runs must be at least 1")
    if options.ledger and not options.ledger.is_file():
        raise InputError(f"there is no ledger at {options.ledger}")
    ledger = open_ledger(options.ledger or ledger_path(config))
    known = ledger.data_sets()
    if options.name and options.name not in known:
        raise InputError(
            f"the ledger {ledger.path} has no data set {options.name!r}; {suggest(options.name, known)}"
        )
    names = [options.name] if options.name else [config.private.name] if config else known
    print(f"Ledger: {ledger.path}" + ("" if names else "\nNothing has been spent."))
    if kind := untrusted_file_system(ledger.path):
        log.warning(
            "the ledger lies on %s, whose locks may not reach other machines. Two runs at once could then "
            "damage it or pass the cap; keep it on a local disk, or run from one machine only",
            kind,
        )
    for name in names:
        total = ledger.total(name)
        if total is None:
            print(f"\n{name}: ε = 0; nothing has been released")
        else:
            cap = "" if total.lifetime_epsilon is None else f", of a lifetime ε of {total.lifetime_epsilon:g}"
            mu = f" (μ = {round_up(total.mu):g})" if total.is_exact else ""
            print(
                f"\n{name}: ε = {round_up(total.epsilon):g} at δ = {total.delta:g}{mu} for the worst-off "
                f"unit{cap}"
            )
            print(_what_is_left(ledger.allowance(name, options.runs), options.runs))
        rows = [
            (
                charge.charged_at,
                charge.folder or charge.run[:8],
                charge.stage + ", new units only" * bool(charge.cohort),
                ", ".join(dict.fromkeys(query.partition for query in charge.queries)),
                f"{round_up(run_epsilon(charge.queries, total.delta)):g}"
                if total and charge.released
                else "unreleased, outside the total",
                charge.state,
            )
            for charge in ledger.charges(name)
        ]
        if rows:
            print_table(("Charged", "Run", "Stage", "Partition", "ε alone", "State"), rows)


def _what_is_left(each: float | None, runs: int) -> str:
    if each is None or each == math.inf:
        return "There is no cap; privacy.lifetime_epsilon sets one."
    if (epsilon := math.floor(each * 1000) / 1000) == 0:
        return "Nothing is left for runs on everybody. `mixmin update` trains on new people."
    which = "One further run" if runs == 1 else f"Each of {runs} further runs"
    return f"Left: {which.lower()} of full batches on everybody may have ε = {epsilon:g}."

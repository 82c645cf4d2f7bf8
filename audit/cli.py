"""The `mixmin-audit` command. What is slow is imported only once the arguments have been read."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from audit.options import GAMES, OWN_LOOP_GAMES, Options
from mixmin.commands.options import parse_with_config
from mixmin.commands.terminal import REFUSED, choose, exit_status, print_table

_PIPELINE_RUNS = 300
_OWN_LOOP_BUDGET = {"epsilon": 1.0, "delta": 1e-5, "steps": 4, "sample_rate": 0.5}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="mixmin-audit",
        description="Attack the code that a run uses, and hold what leaks against the ε that it claims.",
        epilog="exit status: 0 no violation found, 2 bad input, 3 a violation",
    )
    return exit_status(lambda: _audit(*choose(parser, "game", GAMES | OWN_LOOP_GAMES, argv)))


def _audit(parser: argparse.ArgumentParser, game: str, argv: Sequence[str]) -> int:
    results = (_audit_own_loop if game in OWN_LOOP_GAMES else _audit_run)(parser, game, argv)
    from audit.verdict import VIOLATION

    return REFUSED if results["verdict"] == VIOLATION else 0


def _audit_own_loop(parser: argparse.ArgumentParser, game: str, argv: Sequence[str]) -> dict[str, Any]:
    for name, default in _OWN_LOOP_BUDGET.items():
        if game in ("update", "columns") and name == "sample_rate":
            continue
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=type(default), default=default, help=f"as for DPSGD [{default}]")
    _add_options(parser, game)
    budget = vars(parser.parse_args(argv))
    options = Options(**{one.name: budget.pop(one.name) for one in fields(Options) if one.name in budget})
    from audit import columns, own_loop, update

    games = {"update": update.play, "columns": columns.play}
    _print(results := games[game](budget, options) if game in games else own_loop.play(game, budget, options))
    return results


def _audit_run(parser: argparse.ArgumentParser, game: str, argv: Sequence[str]) -> dict[str, Any]:
    _add_options(parser, game)
    config, given = parse_with_config(parser, argv)
    options = Options(**{one.name: getattr(given, one.name) for one in fields(Options) if one.name in given})
    from audit.session import run_audit

    results, path = run_audit(game, config, options)
    _print(results)
    print(f"Results: {path}, and {path.with_suffix('.png').name} beside it")
    return results


def _add_options(parser: argparse.ArgumentParser, game: str) -> None:
    def count(flag: str, default: int, meaning: str) -> None:
        parser.add_argument(flag, type=int, default=default, metavar="N", help=f"{meaning} [{default}]")

    if game == "weights":
        count("--runs", Options.runs, "runs with each canary, and as many with none")
        parser.add_argument("--each-step", action="store_true", help="also attack each step's noisy sum")
    elif game == "finetune":
        count("--gradient-canaries", Options.gradient_canaries, "canaries that are judged from each step")
        count("--input-canaries", Options.input_canaries, "canaries that are judged from the final model")
    elif game == "columns":
        count("--runs", Options.runs, "runs with each canary, and as many with none")
    elif game in OWN_LOOP_GAMES:
        count("--gradient-canaries", Options.gradient_canaries, "canaries that are judged from each step")
    else:
        count("--runs", _PIPELINE_RUNS, "runs of both stages, each with many canaries")
    if game in ("weights", "finetune"):
        count("--background", Options.background, "the most real units to train on beside the canaries")
        parser.add_argument(
            "--stand-in",
            metavar="DATA",
            help="in place of the private data: one of the config's public sets, or a public file like it",
        )
    parser.add_argument(
        "--confidence",
        type=float,
        default=Options.confidence,
        metavar="P",
        help=f"of each bound, and of the verdict [{Options.confidence}]",
    )


def _print(results: dict[str, Any]) -> None:
    rows = results["rows"]
    columns = {
        "bound": "ε at least",
        "gaussian_dp": "Gaussian-DP " + ("bound" if results["gaussian_dp_is_a_bound"] else "estimate"),
        "without_noise": "Without noise",
        "ceiling": "Ceiling",
    }
    columns = {key: title for key, title in columns.items() if rows[0][key] is not None}
    print(
        f"Claim: ε = {results['claimed_epsilon']:g} at δ = {results['delta']:g}. "
        f"Confidence: {100 * results['confidence']:g}%. Data: {results['data']}."
    )
    print_table(
        ("Canary", "View", "Trials", *columns.values(), "Verdict"),
        (
            (
                row["canary"],
                row["view"],
                f"{row['trials']:,}",
                *(f"{row[key]:.2f}" for key in columns),
                row["verdict"] + (" (weak)" if _is_weak(row) else ""),
            )
            for row in rows
        ),
    )
    if any(map(_is_weak, rows)):
        print("A weak attack finds no violation even without noise, so its pass shows nothing.")
    if results["verdict"] == "pass":
        print("No violation was found. That is evidence, and no proof.")
    else:
        print("VIOLATION: an attack made fewer errors than the claim allows. Release nothing from this code.")


def _is_weak(row: dict[str, Any]) -> bool:
    return bool(row["verdict"] == "pass" and not row["control_is_caught"])

"""Run rows of the league. Each is stored as it ends, and the table is made from all that are stored."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from experiments.harness.bench import add_bench_options
from experiments.harness.datasets.fashion import add_fashion_option
from experiments.harness.paired import rounded
from experiments.harness.results import RESULTS, Results, as_json, machine
from experiments.league.row import Folders, Row
from experiments.league.table import further_arms, league_table
from mixmin.errors import InputError, suggest
from mixmin.progress import quietly

MODULES = [
    "experiments.league.images",
    "experiments.league.names",
    "experiments.league.tables",
    "experiments.league.releases",
    "experiments.league.studies",
    "experiments.league.text",
]
"""Each has `ROWS`. The table keeps this order."""


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments league", description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of data sets; see experiments/README.md")
    parser.add_argument(
        "--rows", nargs="*", help="the rows to run (default: all); none only prints the table"
    )
    parser.add_argument("--arms", nargs="+", help="run only these arms, and keep the others' stored scores")
    parser.add_argument("--first-seed", type=int, default=0, help="to choose constants on other seeds")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for results")
    parser.add_argument("--cifar", type=Path, help="the folder of CIFAR-10, with test/CLASS/*.png")
    add_fashion_option(parser)
    add_bench_options(parser)
    options = parser.parse_args(argv)
    rows, folders = all_rows(), Folders(options.data, options.fashion, options.work.absolute(), options.cifar)
    for name in options.rows or ():
        if name not in rows:
            raise InputError(f"--rows: there is no row {name!r}; {suggest(name, rows)}")
    for name in rows if options.rows is None else options.rows:
        seeds = range(options.first_seed, options.first_seed + (options.seeds or rows[name].seeds))
        play(rows[name], folders, seeds, options.arms, options.out / "league" / f"{name}.json")
    if stored := stored_rows(options.out):
        print(league_table(stored), further_arms(stored), sep="\n\n")


def all_rows() -> dict[str, Row]:
    return {row.name: row for module in MODULES for row in import_module(module).ROWS}


def stored_rows(results: Path = RESULTS) -> list[Results]:
    files = (results / "league" / f"{name}.json" for name in all_rows())
    return [json.loads(file.read_bytes()) for file in files if file.exists()]


def play(row: Row, folders: Folders, seeds: Sequence[int], only: Sequence[str] | None, file: Path) -> None:
    before: dict[str, Any] = (
        json.loads(file.read_bytes()) if only and file.exists() else {"seeds": list(seeds), "scores": {}}
    )
    if before["seeds"] != list(seeds):
        raise InputError(f"--arms: {file} has other seeds, so its scores would not pair with the new ones")
    scores: dict[str, list[float | None]] = {}
    for seed in seeds:
        with quietly():
            found = {name: arm() for name, arm in row.arms(folders, seed).items() if not only or name in only}
        print(
            row.name, f"seed {seed}:", *(f"{name} {score:.4f}" for name, score in found.items()), flush=True
        )
        for name, score in found.items():
            scores.setdefault(name, []).append(rounded(score))
    described = {key: getattr(row, key) for key in ("name", "title", "metric", "lower_is_better")}
    content = described | {"machine": machine(), "seeds": list(seeds), "scores": before["scores"] | scores}
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(as_json(content) + "\n", encoding="utf-8")

"""The `mixmin` command.

Each subcommand lives in `mixmin.commands`, and imports what is slow only when it runs.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import mixmin
from mixmin.commands.terminal import choose, exit_status

COMMANDS = {
    "demo": "run all stages on scikit-learn's digits, with no download",
    "init": "write a commented config",
    "check": "validate the config and the data, and print the plan; spends nothing",
    "run": "run the stages that are not done",
    "update": "train the last release further on new people alone, at the same total ε",
    "merge": "make one release from several hospitals' releases; spends nothing",
    "sweep": "try a grid of settings: for nothing on public data, or at a price on private data",
    "compare": "train at several ε outside the guarantee, to see what each budget would give",
    "learn_weights": "stage 1: learn the mixture privately",
    "pretrain": "stage 2: train on the public mixture",
    "finetune": "stage 3: DP-SGD on the private data",
    "evaluate": "measure the model on the test units",
    "report": "write one HTML page on a run, or on several side by side",
    "predict": "apply the released model to new files or prompts",
    "export": "copy the released model to hand it over, and with --onnx add it as ONNX",
    "generate": "sample texts from a released language model; spends nothing",
    "budget": "show what a data set has spent",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="mixmin",
        description="Learn privately which public data to pretrain on, then finetune with DP.",
        epilog="exit status: 0 success, 2 bad input, 3 a refusal on privacy grounds",
    )
    parser.add_argument("--version", action="version", version=f"mixmin {mixmin.__version__}")
    command, name, arguments = choose(parser, "command", COMMANDS, argv)
    return exit_status(lambda: import_module(f"mixmin.commands.{name}").main(command, arguments))


def main_of(*command: str) -> NoReturn:
    """`python -m mixmin.STAGE`, or without a command, `python -m mixmin`."""
    search_working_folder_last()
    raise SystemExit(main([*command, *sys.argv[1:]]))


def search_working_folder_last() -> None:
    """`python -m` searches it first, so a user's proxies.py or datasets.py would pass for the package."""
    if not sys.flags.safe_path:
        sys.path += [str(Path(mixmin.__file__).parents[1]), sys.path.pop(0)]

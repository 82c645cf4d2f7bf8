import argparse
from collections.abc import Sequence
from pathlib import Path

from mixmin.commands.evaluate import add_evaluation_flags, evaluation_overrides
from mixmin.commands.options import parse_with_overrides
from mixmin.config import load_config
from mixmin.errors import InputError


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument(
        "runs",
        nargs="*",
        type=Path,
        metavar="RUN",
        help="configs, or folders of evaluated runs; the first is compared with the others",
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="left out, the first run's private/report.html"
    )
    add_evaluation_flags(parser)
    options, overrides = parse_with_overrides(parser, argv, required=False)
    overrides |= evaluation_overrides(options)
    paths = [options.config, *options.runs] if options.config else options.runs
    if overrides and all(path.is_dir() for path in paths):
        raise InputError(
            f"--{next(iter(overrides))} overrides a config's key, and no run is named by its config"
        )
    runs = [path if path.is_dir() else load_config(path, overrides) for path in paths]
    from mixmin.report import report

    print(report(runs, out=options.out))

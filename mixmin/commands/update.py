import argparse
from collections.abc import Sequence
from pathlib import Path

from mixmin.commands.options import add_rerun, parse_with_config, require_data


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument(
        "--from",
        dest="previous",
        type=Path,
        required=True,
        metavar="RUN",
        help="the last run's folder, or its release",
    )
    add_rerun(parser, "run this update again, which charges its new people a second time")
    config, options = parse_with_config(parser, argv)
    require_data(config)
    from mixmin.updating import update

    update(config, options.previous, rerun=options.rerun)

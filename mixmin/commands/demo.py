import argparse
from collections.abc import Sequence
from pathlib import Path


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("runs/demo"),
        metavar="FOLDER",
        help="where to work (default: runs/demo)",
    )
    parser.add_argument(
        "--data", choices=("images", "table"), default="images", help="the kind of data (default: images)"
    )
    options = parser.parse_args(argv)
    from mixmin.commands.tour import tour

    tour(options.output, options.data)

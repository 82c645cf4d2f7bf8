import argparse
from collections.abc import Sequence
from pathlib import Path


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument("releases", nargs="+", metavar="RELEASE", help="a release's folder, or its Hub name")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FOLDER", help="a new folder for the merged release"
    )
    options = parser.parse_args(argv)
    from mixmin.merging import merge

    print(f"Wrote {merge(options.releases, options.out)}. Its README.md states each site's guarantee.")

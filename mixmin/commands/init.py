import argparse
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from mixmin.errors import InputError

_TEMPLATES = {"images": "images.yaml", "text": "text.yaml"}


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument(
        "file", nargs="?", type=Path, default=Path("run.yaml"), help="where to write (default: run.yaml)"
    )
    parser.add_argument(
        "--data", choices=_TEMPLATES, default="images", help="the kind of private data (default: images)"
    )
    options = parser.parse_args(argv)
    if options.file.exists():
        raise InputError(f"{options.file} exists already; give another name")
    options.file.parent.mkdir(parents=True, exist_ok=True)
    options.file.write_bytes((files("mixmin.config") / _TEMPLATES[options.data]).read_bytes())
    print(f"Wrote {options.file}. Edit it, then: mixmin check --config {options.file}")

import argparse
from collections.abc import Sequence
from pathlib import Path

from mixmin.commands.options import add_model, model_folder, parse_with_optional_config


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    add_model(parser)
    parser.add_argument("--onnx", action="store_true", help="add an image model as ONNX, and check it")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FOLDER",
        help="a new folder; left out, `export` in the run's or in this one",
    )
    config, options = parse_with_optional_config(parser, argv)
    folder = model_folder(options.model, config)
    from mixmin.export import ONNX, export

    out = options.out or (config.output if config else Path()) / "export"
    export(folder, out.absolute(), config, onnx=options.onnx)
    print(out / ONNX if options.onnx else out)

import argparse
import csv
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from mixmin.commands.options import parse_with_optional_config
from mixmin.config.schema import Compute
from mixmin.errors import InputError
from mixmin.models.names import DESCRIPTION
from mixmin.progress import log
from mixmin.runs.folder import MODEL, STATEMENT, RunFolder
from mixmin.storage import read_json, spreadsheet_text


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument(
        "inputs", nargs="+", help="images, folders or tables of them; for a language model, prompts"
    )
    parser.add_argument(
        "--model", type=Path, metavar="FOLDER", help="a released model, in place of the config's"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the CSV here, not to the terminal")
    config, options = parse_with_optional_config(parser, argv)
    folder = _model_folder(options.model or (config and RunFolder.of(config).release / MODEL))
    if (folder / STATEMENT).exists() and not read_json(folder / STATEMENT)["private"]:
        log.warning("this model is NOT PRIVATE")
    from mixmin.tasks import task_class
    from mixmin.training.ranks import Ranks

    ranks = Ranks.join(config.compute if config else Compute())
    rows = list(
        task_class(read_json(folder / DESCRIPTION)["task"]).predict(folder, options.inputs, config, ranks)
    )
    if ranks.leads:
        with (
            options.out.open("w", newline="", encoding="utf-8")
            if options.out
            else nullcontext(sys.stdout) as file
        ):
            for values in (rows[0].keys(), *(row.values() for row in rows)):
                cells = [
                    f"{value:.6g}" if isinstance(value, float) else spreadsheet_text(str(value))
                    for value in values
                ]
                csv.writer(file, lineterminator="\n").writerow(cells)


def _model_folder(named: Path | None) -> Path:
    if named is None:
        raise InputError("name the model, with --config FILE or --model FOLDER")
    for folder in (named, named / MODEL, named / "release" / MODEL):
        if (folder / DESCRIPTION).exists():
            return folder.absolute()
    raise InputError(f"there is no model of mixmin's at {named}; `mixmin run` makes one")

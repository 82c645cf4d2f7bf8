import argparse
import csv
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TextIO

from mixmin.commands.options import add_model, model_folder, parse_with_optional_config
from mixmin.config.names import DESCRIPTION
from mixmin.config.sections import Compute
from mixmin.errors import InputError
from mixmin.progress import log
from mixmin.runs.folder import METRICS
from mixmin.storage import digest_files, free_name, read_json, replacing, spreadsheet_text


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument(
        "inputs", nargs="+", help="files or folders of records; for a language model, prompts"
    )
    add_model(parser)
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the CSV here, not to the terminal")
    parser.add_argument(
        "--threshold",
        type=_threshold,
        help="say yes from this probability on, or by the released thresholds: balanced, sensitive or "
        "specific; left out, balanced if any were released",
    )
    config, options = parse_with_optional_config(parser, argv)
    folder = model_folder(options.model, config)
    if isinstance(options.threshold, float):
        if not (classes := read_json(folder / DESCRIPTION).get("classes")):
            raise InputError("--threshold: this model has no classes")
        thresholds = dict.fromkeys(classes, options.threshold)
    else:
        thresholds = _released_thresholds(folder, options.threshold)
    from mixmin.tasks import predict
    from mixmin.training.ranks import Ranks

    ranks = Ranks.join(config.compute if config else Compute())
    rows = list(predict(folder, options.inputs, config, ranks))
    for row in rows:
        row |= {
            free_name(f"{name} flagged", row): "yes" if float(row[name]) >= cut else "no"
            for name, cut in thresholds.items()
        }
    if ranks.leads:
        with _writing(options.out) if options.out else nullcontext(sys.stdout) as file:
            table: list[Iterable[object]] = [rows[0], *(row.values() for row in rows)]
            for values in table:
                cells = [
                    f"{value:.6g}" if isinstance(value, float) else spreadsheet_text(str(value))
                    for value in values
                ]
                csv.writer(file, lineterminator="\n").writerow(cells)


@contextmanager
def _writing(out: Path) -> Iterator[TextIO]:
    """A file is replaced whole or not at all, and keeps its permissions. A pipe or a device stays one."""
    is_stream = out.exists() and not out.is_file()
    with (
        nullcontext(out) if is_stream else replacing(out.resolve()) as path,
        path.open("w", newline="", encoding="utf-8") as file,
    ):
        if out.is_file():
            shutil.copymode(out, path)
        yield file


def _threshold(text: str) -> str | float:
    if text in ("balanced", "sensitive", "specific"):
        return text
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not balanced, sensitive, specific or a number from 0 to 1")


def _released_thresholds(folder: Path, point: str | None) -> dict[str, float]:
    """By class, from the metrics beside the model, if they were measured on this very model."""
    path = folder.parent / METRICS
    released = read_json(path) if path.exists() else None
    classes = released.get("classes", {}) if released and released["model"] == digest_files(folder) else {}
    thresholds = {
        name: own["thresholds"][point or "balanced"]["threshold"]
        for name, own in classes.items()
        if own["thresholds"]
    }
    if point and not classes:
        raise InputError(
            f"--threshold: {path} has none for this model; `mixmin evaluate --release` makes them"
        )
    if drowned := [name for name in classes if name not in thresholds]:
        log.warning("too few test cases to release a threshold, so no yes or no for: %s", ", ".join(drowned))
    return thresholds

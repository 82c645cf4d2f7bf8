import argparse
import csv
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TextIO

from mixmin.commands.options import add_model, model_folder, parse_with_optional_config
from mixmin.config.names import DESCRIPTION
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
    parser.add_argument(
        "--keep",
        nargs="+",
        default=[],
        metavar="COLUMN",
        help="copy these columns of the input; a table's ids are copied anyway",
    )
    config, options = parse_with_optional_config(parser, argv)
    folder = model_folder(options.model, config)
    from mixmin.predicting import predict, prediction_names

    described, released = read_json(folder / DESCRIPTION), _released_metrics(folder)
    if isinstance(options.threshold, float):
        if not described.get("classes"):
            raise InputError("--threshold: this model has no classes")
        thresholds = dict.fromkeys(prediction_names(described), options.threshold)
    else:
        thresholds = _released_thresholds(released, folder, options.threshold)
    rows, margin = [], (released.get("prediction_interval") or {}).get("margin")
    for row in predict(folder, options.inputs, config, options.keep):
        added = {
            f"{name} flagged": "yes" if float(row[name]) >= cut else "no" for name, cut in thresholds.items()
        }
        ends = {"low": -margin, "high": margin} if margin is not None else {}
        further = {
            f"{name} {end}": float(row[name]) + by
            for end, by in ends.items()
            for name in described["classes"]
        }
        own = [*row.items()]
        size = 1 + len(prediction_names(described)) if "classes" in described else len(own)
        rows.append(
            dict(
                [
                    *own[:size],
                    *((free_name(name, row), value) for name, value in (added | further).items()),
                    *own[size:],
                ]
            )
        )
    if os.environ.get("RANK", "0") == "0":
        with _writing(options.out) if options.out else nullcontext(sys.stdout) as file:
            header = [*dict.fromkeys(name for row in rows for name in row)]
            table: list[Iterable[object]] = [
                header,
                *([row.get(name, "") for name in header] for row in rows),
            ]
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


def _released_metrics(folder: Path) -> dict[str, Any]:
    """Those beside the model, if they were measured on this very model."""
    path = folder.parent / METRICS
    return read_json(path) if path.exists() and read_json(path)["model"] == digest_files(folder) else {}


def _released_thresholds(released: dict[str, Any], folder: Path, point: str | None) -> dict[str, float]:
    classes = released.get("classes", {})
    points = {name: own["thresholds"].get(point or "balanced") for name, own in classes.items()}
    if point and not classes:
        raise InputError(
            f"--threshold: {folder.parent / METRICS} has none for this model; `mixmin evaluate --release` "
            "makes them"
        )
    if drowned := [name for name, own in points.items() if not own]:
        log.warning("too few test cases to release a threshold, so no yes or no for: %s", ", ".join(drowned))
    return {name: own["threshold"] for name, own in points.items() if own}

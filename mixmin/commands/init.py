import argparse
import json
import os
import re
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template

from mixmin.errors import InputError, suggest
from mixmin.progress import log

_TEMPLATES = {"images": "images.yaml", "text": "text.yaml", "table": "table.yaml"}
_EXAMPLE_HEADER = ["patient_id", "age", "HR", "ward", "outcome"]
_ID = re.compile(r"(?i:(.*[ _-])?id|unnamed: \d+|__index_level_\d+__)|.*[a-z](ID|Id)")
_LABEL = re.compile(r"(?i)labels?|outcome|target|class|y")


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument(
        "file", nargs="?", type=Path, default=Path("run.yaml"), help="where to write (default: run.yaml)"
    )
    parser.add_argument(
        "--data", choices=_TEMPLATES, default="images", help="the kind of private data (default: images)"
    )
    parser.add_argument(
        "--from",
        dest="table",
        type=Path,
        metavar="FILE",
        help="a table, whose header alone gives the columns",
    )
    parser.add_argument("--label", metavar="COLUMN", help="that table's column to predict")
    parser.add_argument(
        "--positive", metavar="VALUE", help="the label's value to predict, unless it is 0 or 1"
    )
    options = parser.parse_args(argv)
    if options.table and options.data != "table":
        raise InputError("--from reads a table's header, and needs --data table")
    if options.file.exists():
        raise InputError(f"{options.file} exists already; give another name")
    text = (files("mixmin.config") / _TEMPLATES[options.data]).read_text(encoding="utf-8")
    if options.data == "table":
        text = Template(text).substitute(
            _table_keys(options.table, options.file.parent, options.label, options.positive)
        )
    options.file.parent.mkdir(parents=True, exist_ok=True)
    options.file.write_text(text, encoding="utf-8")
    print(f"Wrote {options.file}. Edit it, then: mixmin check --config {options.file}")


def _table_keys(table: Path | None, folder: Path, named: str | None, positive: str | None) -> dict[str, str]:
    """The label and the unit are guessed from the columns' names, since no row is read."""
    from mixmin.data.cells import folded
    from mixmin.data.tables.header import read_header
    from mixmin.data.units import names_a_person

    header = read_header(table) if table else _EXAMPLE_HEADER
    unit = next(filter(names_a_person, header), None)
    ids = [name for name in header if name != unit and (_ID.fullmatch(name) or names_a_person(name))]
    others = [name for name in header if name != unit and name not in ids]
    if len(others) < 2:
        raise InputError(
            f"{table}: a table needs a column of labels and an input, and its header is {header}"
        )
    likely = [name for name in others if (folded(name) == folded(named) if named else _LABEL.fullmatch(name))]
    if named and len(likely) != 1:
        raise InputError(f"--label: {table} has no one column {named!r}; {suggest(named, others)}")
    if (label := likely[0] if len(likely) == 1 else None) is None:
        log.warning(
            "no column's name says that it is the label; fill in `labels` and `classes`, or use --label"
        )
    lines = (f"    {'# ' * (name in ids)}{_quoted(name)}:" for name in header if name not in (unit, label))
    return {
        "path": _quoted(Path(os.path.relpath(table, folder)).as_posix()) if table else "private.csv",
        "labels": _quoted(label) if label else "",
        "classes": _quoted(positive or label or "") if positive or label else "",
        "unit": f"unit: {_quoted(unit)}" if unit else "# unit: patient_id",
        "columns": "\n".join(lines),
    }


def _quoted(name: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z][\w./-]*", name) and name.lower() != "null"
    return name if is_plain else json.dumps(name, ensure_ascii=not name.isprintable())

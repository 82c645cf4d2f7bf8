"""Where a study's figures go: a JSON file with the command and the machine that made them."""

import argparse
import json
import os
import platform
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
CONFIGS, RESULTS = ROOT / "experiments" / "configs", ROOT / "experiments" / "results"

Row = dict[str, Any]
Results = dict[str, Any]


class MissingRow(LookupError):
    """The study was run without this part."""


def study_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """The options that every study has."""
    parser = argparse.ArgumentParser(prog=f"python -m experiments {name}", description=description)
    parser.add_argument("--quick", action="store_true", help="a tiny size, to see that the study runs")
    parser.add_argument("--out", type=Path, help="the folder for results (default: experiments/results)")
    return parser


def results_path(name: str, options: argparse.Namespace) -> Path:
    """A quick run never replaces the reported figures."""
    folder: Path = options.out or (Path("runs", "quick") if options.quick else RESULTS)
    return folder / f"{name}.json"


def stored_results(name: str, options: argparse.Namespace) -> Results:
    """What a run of some parts of a study adds to: the figures so far, if they are of the same size."""
    path = results_path(name, options)
    stored: Results = json.loads(path.read_bytes()) if path.exists() else {}
    return stored if stored.get("quick") == options.quick else {}


def write_results(name: str, options: argparse.Namespace, figures: Results) -> Path:
    path = results_path(name, options)
    path.parent.mkdir(parents=True, exist_ok=True)
    header = {"command": f"python -m experiments {name}", "quick": options.quick, "machine": machine()}
    path.write_text(as_json(header | figures) + "\n", encoding="utf-8")
    return path


def machine() -> Row:
    return {"cpu": _cpu_name(), "cores": os.cpu_count(), "torch": version("torch")}


def as_json(value: object, indent: str = "") -> str:
    """JSON with one row to a line, so that a file reads, and differs from the last, like a table."""
    inner = indent + " "
    if isinstance(value, list) and any(isinstance(row, dict) for row in value):
        lines, brackets = [json.dumps(row) for row in value], "[]"
    elif isinstance(value, dict) and any(isinstance(part, dict | list) for part in value.values()):
        lines = [f"{json.dumps(str(key))}: {as_json(part, inner)}" for key, part in value.items()]
        brackets = "{}"
    else:
        return json.dumps(value)
    body = ",\n".join(inner + line for line in lines)
    return f"{brackets[0]}\n{body}\n{indent}{brackets[1]}"


def find(rows: Iterable[Row], **wanted: object) -> Row:
    for row in rows:
        if all(row[key] == value for key, value in wanted.items()):
            return row
    raise MissingRow(wanted)


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor()

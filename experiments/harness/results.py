"""Where a study's figures go: a JSON file with the command and the machine that made them."""

import argparse
import json
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
CONFIGS, RESULTS = ROOT / "experiments" / "configs", ROOT / "experiments" / "results"


def study_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """The options that every study has."""
    parser = argparse.ArgumentParser(prog=f"python -m experiments {name}", description=description)
    parser.add_argument("--quick", action="store_true", help="a tiny size, to see that the study runs")
    parser.add_argument("--out", type=Path, help="the folder for results (default: experiments/results)")
    return parser


def write_results(name: str, options: argparse.Namespace, figures: dict[str, Any]) -> Path:
    """Write NAME.json. A quick run never replaces the reported figures."""
    folder: Path = options.out or (Path("runs", "quick") if options.quick else RESULTS)
    folder.mkdir(parents=True, exist_ok=True)
    machine = {"cpu": _cpu_name(), "cores": os.cpu_count(), "torch": version("torch")}
    header = {"command": f"python -m experiments {name}", "quick": options.quick, "machine": machine}
    path = folder / f"{name}.json"
    path.write_text(json.dumps(header | figures, indent=1) + "\n", encoding="utf-8")
    return path


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor()

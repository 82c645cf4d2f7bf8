"""Time and peak memory of a whole run on the ACS income table, and on a tenth of it. Every other state is
private, and each of the rest is a public source."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import yaml

from experiments.benchmarks.scale import measure_run
from experiments.harness import markdown
from experiments.harness.results import study_parser, write_results
from experiments.league.row import Folders
from experiments.league.tables import ACS, ACS_INPUTS, ACS_LABEL, read


def main(argv: Sequence[str]) -> None:
    parser = study_parser("table_scale", __doc__)
    parser.add_argument("--data", type=Path, help="the folder of data sets; see experiments/README.md")
    options = parser.parse_args(argv)
    rows = read(Folders(options.data, Path(), Path()), ACS)
    shares = [0.005] if options.quick else [0.1, 1]
    figures = {"runs": [_measure(rows.sample(frac=share, random_state=0)) for share in shares]}
    print(table(figures), write_results("table_scale", options, figures), sep="\n\n")


def table(figures: dict[str, Any]) -> str:
    return markdown.table(
        ["ACS rows", "Of which private", "Processor time", "Peak memory"],
        (
            [
                f"{run['records']:,}",
                f"{run['private']:,}",
                f"{run['cpu_seconds']:.0f} s",
                f"{run['peak_megabytes']:,} MB",
            ]
            for run in figures["runs"]
        ),
    )


def _measure(rows: pd.DataFrame) -> dict[str, Any]:
    is_private = rows["state"].isin(sorted(rows["state"].unique())[::2])
    labels = {"labels": ACS_LABEL, "classes": [ACS_LABEL]}
    settings = {
        "task": "binary",
        "modality": "table",
        "output": "run",
        "private": {"name": "acs", "path": "private.parquet", "columns": ACS_INPUTS} | labels,
        "public": {"states": {"path": "public.parquet", "split_by": "state"}},
        "privacy": {"epsilon": 1, "delta": 1e-7, "ledger": "ledger.sqlite"},
        "compute": {"cache": "cache"},
    }
    with TemporaryDirectory() as scratch:
        rows[is_private].to_parquet(Path(scratch, "private.parquet"), index=False)
        rows[~is_private].to_parquet(Path(scratch, "public.parquet"), index=False)
        Path(scratch, "run.yaml").write_text(yaml.safe_dump(settings), encoding="utf-8")
        return {"private": int(is_private.sum())} | measure_run(Path(scratch, "run.yaml"), len(rows))

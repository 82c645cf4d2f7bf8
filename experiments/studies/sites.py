"""Do the weights find out public sites that mislead? Nevada's ACS rows are private. Of four public states,
one has its labels turned, and one gives ages in months and hours by the day."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from experiments.harness import markdown
from experiments.harness.bench import add_bench_options
from experiments.harness.results import study_parser, write_results
from experiments.league.row import Folders
from experiments.league.table_arms import Sites, TableProblem
from experiments.league.tables import ACS_LABEL, acs
from mixmin.progress import quietly

_SOUND, _TURNED, _OTHER_UNITS = ("CO", "UT"), "WA", "NM"
_ARMS: dict[str, dict[str, Any]] = {
    "uniform": {"mixture.method": "uniform"},
    "learned from labels": {},
    "learned from labels and inputs": {"mixture.input_shift": True},
}


def main(argv: Sequence[str]) -> None:
    parser = study_parser("sites", __doc__)
    parser.add_argument("--data", type=Path, help="the folder of data sets; see experiments/README.md")
    add_bench_options(parser)
    options = parser.parse_args(argv)
    sites = _misleading(acs(Folders(options.data, Path(), Path()), "NV"))
    seeds, rows = range(options.seeds or (1 if options.quick else 8)), []
    for name, overrides in _ARMS.items():
        with quietly():
            runs = [
                TableProblem(sites, options.work.absolute() / "sites", seed).with_weights(overrides)
                for seed in seeds
            ]
        found = np.mean(
            [[score, own[f"site/{_TURNED}"], own[f"site/{_OTHER_UNITS}"]] for score, own in runs], axis=0
        )
        rows.append(
            {"mixture": name}
            | dict(zip(("auroc", "turned", "other_units"), found.round(4).tolist(), strict=True))
        )
    figures = {"seeds": len(seeds), "rows": rows}
    print(table(figures), write_results("sites", options, figures), sep="\n\n")


def table(figures: dict[str, Any]) -> str:
    return markdown.table(
        ["Mixture", "Weight on turned labels", "Weight on other units", "AUROC"],
        (
            [row["mixture"], *(f"{row[key]:.3f}" for key in ("turned", "other_units", "auroc"))]
            for row in figures["rows"]
        ),
    )


def _misleading(sites: Sites) -> Sites:
    assert sites.public is not None
    public = sites.public[sites.public["site"].isin([*_SOUND, _TURNED, _OTHER_UNITS])]
    is_turned, has_other_units = public["site"] == _TURNED, public["site"] == _OTHER_UNITS
    changed = {
        ACS_LABEL: public[ACS_LABEL].mask(is_turned, 1 - public[ACS_LABEL]),
        "AGEP": public["AGEP"] * np.where(has_other_units, 12, 1),
        "WKHP": public["WKHP"] / np.where(has_other_units, 5, 1),
    }
    return replace(sites, public=public.assign(**changed))

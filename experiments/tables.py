"""Fill the docs' tables from the results files. A block there runs from <!-- NAME --> to <!-- end -->."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Iterator, Mapping

from experiments.benchmarks import scale
from experiments.claims import NOT_RUN, claims
from experiments.harness.markdown import table
from experiments.harness.report import Tables
from experiments.harness.results import RESULTS, ROOT, Results
from experiments.studies import (
    architectures,
    baselines_tables,
    composition,
    enron,
    hospitals,
    proxy_budget,
    rare,
    recipe,
    starts_tables,
)

PAGES = [ROOT / "docs" / name for name in ("results.md", "text.md", "runs.md")]
_BLOCK = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
_IMAGE_STUDIES: dict[str, Tables] = {
    "architectures": architectures.tables,
    "baselines": baselines_tables.tables,
    "composition": composition.tables,
    "hospitals": hospitals.tables,
    "proxy_budget": proxy_budget.tables,
    "rare": rare.tables,
    "recipe": recipe.tables,
    "starts": starts_tables.tables,
}


def main(argv: list[str]) -> None:
    argparse.ArgumentParser(prog="python -m experiments tables", description=__doc__).parse_args(argv)
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8"), read_studies()), encoding="utf-8")
        print(page)


def read_studies() -> dict[str, Results]:
    return {path.stem: json.loads(path.read_bytes()) for path in sorted(RESULTS.glob("*.json"))}


def filled(page: str, studies: Mapping[str, Results]) -> str:
    blocks = dict(_blocks(studies))
    return _BLOCK.sub(
        lambda found: f"<!-- {found[1]} -->\n{blocks.get(found[1], NOT_RUN)}\n<!-- end -->", page
    )


def _blocks(studies: Mapping[str, Results]) -> Iterator[tuple[str, str]]:
    yield "claims", claims(studies)
    yield "commands", _commands(studies)
    for name, tables in (_IMAGE_STUDIES | {"enron": enron.tables}).items():
        if name in studies:
            yield from tables(studies[name]).items()
    if "scale" in studies:
        yield "scale", scale.table(studies["scale"])


def _commands(studies: Mapping[str, Results]) -> str:
    def line(name: str) -> list[str]:
        results = studies[name]
        seeds = sorted({len(row["by_seed"]) for row in results.get("rows") or results["heads"]})
        return [f"`{results['command']}`", " or ".join(map(str, seeds)), results["machine"]["cpu"]]

    ours = [name for name in studies if name in _IMAGE_STUDIES]
    return table(["Command", "Seeds", "Processor"], map(line, ours))

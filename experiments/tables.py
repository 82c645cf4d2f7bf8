"""Fill the docs' tables from the results files. A block there runs from <!-- NAME --> to <!-- end -->."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Iterator

from experiments.benchmarks import hosts, interfaces, loop, scale, table_scale
from experiments.claims import NOT_RUN, Studies, claims
from experiments.harness.results import RESULTS, ROOT, Results
from experiments.league.command import stored_rows
from experiments.league.picture import draw
from experiments.league.table import further_arms, league_table
from experiments.studies import ablation, audits, body, budgets, e2e, enron, records, sites

PAGES = [
    *(ROOT / f"docs/{name}.md" for name in ("results", "speed")),
    ROOT / "experiments/README.md",
]
PICTURE = ROOT / "docs/league.png"
_BLOCK = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def main(argv: list[str]) -> None:
    argparse.ArgumentParser(prog="python -m experiments tables", description=__doc__).parse_args(argv)
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8"), read_studies()), encoding="utf-8")
    if rows := stored_rows():
        draw(rows, PICTURE)
    print(*PAGES, PICTURE, sep="\n")


def read_studies() -> dict[str, Results]:
    studies = {path.stem: json.loads(path.read_bytes()) for path in sorted(RESULTS.glob("*.json"))}
    return studies | {row["name"]: row for row in stored_rows()}


def filled(page: str, studies: Studies) -> str:
    blocks = dict(_blocks(studies))
    return _BLOCK.sub(
        lambda found: f"<!-- {found[1]} -->\n{blocks.get(found[1], NOT_RUN)}\n<!-- end -->", page
    )


def _blocks(studies: Studies) -> Iterator[tuple[str, str]]:
    yield "claims", claims(studies)
    if rows := [results for results in studies.values() if "scores" in results]:
        yield "league", league_table(rows)
        yield "further_arms", further_arms(rows)
    makers = {"enron": enron.tables, "e2e": e2e.tables, "audits": audits.tables, "budgets": budgets.tables}
    makers |= {"ablation": ablation.tables, "records": records.tables, "body": body.tables}
    for name, tables in makers.items():
        if name in studies:
            yield from tables(studies[name]).items()
    for name, module in {
        "scale": scale,
        "table_scale": table_scale,
        "sites": sites,
        "hosts": hosts,
        "loop": loop,
        "interfaces": interfaces,
    }.items():
        if name in studies:
            yield name, module.table(studies[name])

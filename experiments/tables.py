"""Fill the docs' tables from the results files. A block there runs from <!-- NAME --> to <!-- end -->."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Iterator, Mapping

from experiments.benchmarks import scale
from experiments.claims import NOT_RUN, claims
from experiments.harness import baseline_tables, study_tables
from experiments.harness.markdown import table
from experiments.harness.report import TABLES
from experiments.harness.results import RESULTS, ROOT
from experiments.harness.study_tables import Results
from experiments.studies import enron

PAGES = [ROOT / "docs" / name for name in ("results.md", "text.md", "runs.md")]
_BLOCK = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
_BESIDE_EACH_OTHER = ("uniform", "learned", "namesake", "namesake_learned", "not_private")
_BESIDE_EACH_OTHER_ALONE = ("search", "published", *_BESIDE_EACH_OTHER)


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
    for study in studies.keys() & TABLES.keys():
        yield from ((name, make(studies[study])) for name, make in TABLES[study].items())
    if "enron" in studies:
        yield "enron", enron.table(studies["enron"]["rows"])
        if grid := studies["enron"].get("step_sizes_on_validation"):
            yield "enron_step_sizes", enron.step_size_table(grid)
    if "scale" in studies:
        yield "scale", scale.table(studies["scale"])
    if "starts" in studies:
        yield "correlations", study_tables.correlations(studies["starts"])
    if "baselines" in studies:
        rows = studies["baselines"]["rows"]
        yield "baselines", baseline_tables.against_epsilon(rows)
        yield "prior_and_learning", study_tables.prior_and_learning(studies["baselines"])
        yield "by_class", baseline_tables.by_class(rows, 1, _BESIDE_EACH_OTHER)
        if means := baseline_tables.means_of_runs(rows):
            yield "finding_by_finding", baseline_tables.against_epsilon(means)
            yield "by_finding", baseline_tables.by_finding(rows, 1, _BESIDE_EACH_OTHER_ALONE)


def _commands(studies: Mapping[str, Results]) -> str:
    def line(name: str) -> list[str]:
        results = studies[name]
        seeds = sorted({len(row["by_seed"]) for row in results.get("rows") or results["heads"]})
        return [f"`{results['command']}`", " or ".join(map(str, seeds)), results["machine"]["cpu"]]

    ours = [name for name in studies if name == "baselines" or name in TABLES]
    return table(["Command", "Seeds", "Processor"], map(line, ours))

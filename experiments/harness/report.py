"""What a study leaves behind: its figures as JSON, its tables as Markdown, and a plot."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from experiments.harness import baseline_tables, study_tables
from experiments.harness.figures import draw
from experiments.harness.results import write_results
from experiments.harness.study_tables import Results

TABLES: dict[str, dict[str, Callable[[Results], str]]] = {
    "architectures": {"architectures": study_tables.architectures},
    "composition": {"composition": study_tables.composition},
    "hospitals": {"hospitals": study_tables.hospitals},
    "proxy_budget": {"proxy_budget": study_tables.proxy_budget},
    "rare": {"rare": study_tables.rare},
    "recipe": {"recipe": study_tables.recipe},
    "starts": {
        "heads": study_tables.heads,
        "metrics": study_tables.metrics,
        "subgroups": study_tables.subgroups,
        "methods": study_tables.methods,
        "refit": study_tables.refit,
    },
}
_NOTE = (
    "Scores are AUROC or, for text, perplexity. Brackets hold a paired difference's 95% interval. "
    "No guarantee covers these figures."
)


def report(name: str, options: argparse.Namespace, results: Results) -> None:
    path = write_results(name, options, {"command": _command(name, options)} | results)
    if name == "baselines":
        tables = dict(baseline_tables.all_tables(results["rows"]))
    else:
        tables = {title.replace("_", " ").capitalize(): make(results) for title, make in TABLES[name].items()}
    text = "\n\n".join([_NOTE, *(f"## {title}\n\n{table}" for title, table in tables.items())]) + "\n"
    path.with_suffix(".md").write_text(text, encoding="utf-8")
    draw(name, results, path.with_suffix(".png"))
    print(f"{text}\n{path}")


def _command(name: str, options: argparse.Namespace) -> str:
    """With each option that bears on the figures, and without the user's paths."""
    given, words = vars(options), ["python -m experiments", name]
    words += [f"--{key} {kind}" for key, kind in (("xrays", "FOLDER"), ("config", "FILE")) if given.get(key)]
    for key in ("seeds", "epsilons", "findings", "methods", "data", "shares", "cells"):
        if given.get(key) is not None:
            values = given[key] if isinstance(given[key], list) else [given[key]]
            words += [f"--{key}", *(str(value).removesuffix(".0") for value in values)]
    return " ".join(words)

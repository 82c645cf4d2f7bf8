"""What a study leaves behind: its figures as JSON, its tables as Markdown, and a plot."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from experiments.harness.plots import Plot, draw
from experiments.harness.results import Results, write_results

Tables = Callable[[Results], dict[str, str]]
"""A study's tables as Markdown, by name."""

_NOTE = (
    "Scores are AUROC or, for text, perplexity. Brackets hold a paired difference's 95% interval. "
    "No guarantee covers these figures."
)


def report(name: str, options: argparse.Namespace, results: Results, tables: Tables, plot: Plot) -> None:
    path = write_results(name, options, {"command": _command(name, options)} | results)
    sections = (
        f"## {title.replace('_', ' ').capitalize()}\n\n{body}" for title, body in tables(results).items()
    )
    text = "\n\n".join([_NOTE, *sections]) + "\n"
    path.with_suffix(".md").write_text(text, encoding="utf-8")
    draw(plot, results, path.with_suffix(".png"))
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

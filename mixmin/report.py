"""One HTML page on one run, or on several side by side."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mixmin.config import Config
from mixmin.errors import InputError
from mixmin.evaluation.stored import EVALUATION
from mixmin.page import render
from mixmin.page.runs import read_runs
from mixmin.storage import replacing

__all__ = ["report"]

RunLike = Config | Mapping[str, Any] | str | os.PathLike[str]


def report(runs: RunLike | Sequence[RunLike], *, out: str | os.PathLike[str] | None = None) -> Path:
    """Write the page, and return its path. It spends no budget, and it is not safe to publish.

    Args:
        runs: each a config, in any form that `mixmin.run` takes, or the folder of an evaluated run. The first
            is compared with each of the others. A config's run is evaluated, unless that has been done.
        out: where to write. Left out, the first run's private/report.html.
    """
    listed = [runs] if isinstance(runs, Config | Mapping | str | os.PathLike) else list(runs)
    if not listed:
        raise InputError("name a run, by its config or its folder")
    found = read_runs([_evaluated(run) for run in listed])
    path = Path(out).expanduser().absolute() if out else found[0].root / "private" / "report.html"
    if path.is_dir():
        raise InputError(f"{path} is a folder; name the page's file")
    for folder in path.resolve().parents:
        if folder.name == "release" and (folder.parent / "private").is_dir():
            raise InputError(f"{folder} is for publishing, and the report holds exact test results")
    if os.environ.get("RANK", "0") == "0":
        with replacing(path) as partial:
            partial.touch(mode=0o600)
            partial.write_text(render(found), encoding="utf-8")
    return path


def _evaluated(run: RunLike) -> Path:
    """The run's folder."""
    if not isinstance(run, Config | Mapping) and (folder := Path(run).expanduser().absolute()).is_dir():
        if not (folder / "private" / EVALUATION).exists():
            raise InputError(f"{folder} holds no evaluation; run `mixmin evaluate`, or name the run's config")
        return folder
    # These import torch, which a page of evaluated folders can do without.
    from mixmin.assessment import assess, is_current
    from mixmin.runs.run import open_run

    with open_run(run) as opened:
        if not is_current(opened):
            assess(opened)
        return opened.folder.root

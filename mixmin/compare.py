"""What each budget would give: the same run at several ε, outside the guarantee."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from mixmin.assessment import assess, is_current
from mixmin.pipeline import finish
from mixmin.progress import log
from mixmin.runs import stages
from mixmin.runs.nested import NestedRun
from mixmin.runs.run import ConfigLike, open_run
from mixmin.runs.status import stages_of


def compare(config: ConfigLike, epsilons: Iterable[float]) -> dict[float, Path]:
    """Train and evaluate a run for each ε under private/compare, and return their folders, lowest ε first.

    Guarantee: nothing here can reach a release. Each run draws keys of its own, is listed outside the
    ledger's total, and has a lineage that says "not private". With each other and with the real run they
    share only the split, and what public data alone decides.
    """
    folders: dict[float, Path] = {}
    backbones: dict[str, Path] = {}
    with open_run(config) as real:
        nested = partial(NestedRun, cache=real.folder.private / "cache")
        for epsilon in sorted(set(epsilons)):
            log.info("What if ε were %g?", epsilon)
            folders[epsilon] = real.folder.private / "compare" / f"epsilon-{epsilon:g}"
            with open_run(real.config.what_if(epsilon, folders[epsilon]), nested) as run:
                for spec in stages_of(run):
                    if spec is stages.BACKBONE:
                        run.share_backbone(backbones)
                    finish(run.config, spec, may_rerun=True)
                if not is_current(run):
                    assess(run)
    return folders

"""All stages, of which those that are done cost nothing."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from mixmin.config import Config
from mixmin.errors import Outdated
from mixmin.finetune import finetune
from mixmin.learn_weights import learn_weights
from mixmin.pretrain import pretrain
from mixmin.privacy.plan import LEARN_WEIGHTS
from mixmin.runs.run import ConfigLike, Run, open_run
from mixmin.runs.stage import check_before_run, was_interrupted
from mixmin.runs.stages import StageSpec
from mixmin.runs.status import has_model_without_weights, stages_of, statuses

_METHODS: dict[str, Callable[..., object]] = {
    one.__name__: one for one in (learn_weights, pretrain, finetune)
}


def run(config: ConfigLike, *, rerun: bool = False) -> Path:
    """Run the stages that are not done, and return the path of the release.

    Args:
        config: a `Config`, a dict of its keys, or the path of its file.
        rerun: run again, with new noise and a new charge, the stages whose inputs have changed. If the run
            was finished and nothing has changed, that is all of them.
    """
    with open_run(config, rerun=rerun) as opened:
        specs = stages_of(opened)
        learns = specs[0].name == LEARN_WEIGHTS
        if learns and not rerun and opened.ranks.from_leader(lambda: has_model_without_weights(opened)):
            raise Outdated(
                "finetune has been paid for on a mixture that was not learned. Put mixture.method back, or "
                "add --rerun to run all stages, for a new charge"
            )
        if not learns:  # Pretraining would publish before the first charge is checked.
            check_before_run(opened, statuses(opened, specs))
        afresh = rerun and _has_ended(opened, specs)
        for spec in specs:
            if afresh and spec.records:
                _METHODS[spec.name](opened.config, rerun=True)
            else:
                finish(opened.config, spec, may_rerun=rerun)
        return opened.folder.release


def finish(config: Config, spec: StageSpec, *, may_rerun: bool) -> None:
    """Reuse, resume or begin a stage. Only one that is outdated is run again."""
    try:
        _METHODS[spec.name](config)
    except Outdated:
        if not may_rerun:
            raise
        _METHODS[spec.name](config, rerun=True)


def _has_ended(run: Run, specs: list[StageSpec]) -> bool:
    found = statuses(run, specs).values()
    return run.ranks.from_leader(
        lambda: all(one.is_published and not was_interrupted(run, one) for one in found)
    )

"""Meeting the later stages' failures now, on public data, while nothing has been spent."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory

from mixmin.data.sources import Weights
from mixmin.errors import explained
from mixmin.mixture.priors import starting_weights
from mixmin.privacy.clipping import ModelCheck
from mixmin.progress import quietly
from mixmin.runs.run import Run
from mixmin.runs.training import pretrain_model, try_finetuning
from mixmin.runs.weights import capped
from mixmin.storage import replacing


def try_later_stages(run: Run) -> ModelCheck:
    """Raise if the start is refused, the proxies cannot be built, no mixture meets the cap on repeats, or
    the model cannot be pretrained, saved or finetuned as the config asks."""
    task, _ = run.task, run.initial
    if run.config.mixture.method == "learned":
        task.try_proxies()
    try_pretraining(run)
    with TemporaryDirectory(dir=run.folder.private) as scratch, replacing(Path(scratch, "model")) as partial:
        task.save(task.initial_model(), partial)
    return try_finetuning(run, task.initial_model(), _prior(run))


def try_pretraining(run: Run) -> None:
    """One step. That of a head would first encode all the public data, and is left out."""
    if run.config.pretrain.steps and run.config.pretrain.method != "head":
        with quietly(), explained("pretrain: a step fails with this model and pretrain.batch_size"):
            one_step = run.config.pretrain.model_copy(update={"steps": 1, "head_steps": 0})
            pretrain_model(run, run.task.initial_model(), _prior(run), one_step)


def _prior(run: Run) -> Weights:
    return capped(run.config, run.task.sources, starting_weights(run.config.mixture, run.task.sources))

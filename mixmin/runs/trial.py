"""Meeting the later stages' refusals now, on public data, while nothing has been spent."""

from __future__ import annotations

from mixmin.mixture.priors import starting_weights
from mixmin.privacy.clipping import ModelCheck, check_model
from mixmin.runs.run import Run
from mixmin.runs.weights import capped


def try_later_stages(run: Run) -> ModelCheck:
    """Raise if the proxies cannot be built, if no mixture meets the cap on repeats, or if the model cannot be
    finetuned as the config asks."""
    config, task = run.config, run.task
    if config.mixture.method == "learned":
        task.try_proxies()
    weights = capped(config, task.sources, starting_weights(config.mixture, task.sources))
    job = task.finetuning(task.start(), weights)
    return check_model(job.module.eval(), job.loss, job.public)

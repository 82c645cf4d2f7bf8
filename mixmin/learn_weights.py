"""Stage 1: learn privately how to mix the public sources."""

if __name__ == "__main__":  # Before the imports, so that help and mistakes are quick.
    from mixmin.cli import main_of

    main_of("learn_weights")

import math
import os
from pathlib import Path
from typing import Any

from mixmin.config import Config
from mixmin.config.defaults import FOR_OWN_SCORES
from mixmin.data.sources import Weights
from mixmin.mixture import Likelihood, descend, plan_learner
from mixmin.mixture.positives import Reference
from mixmin.mixture.priors import as_table, starting_weights
from mixmin.privacy.budget import Budget
from mixmin.privacy.plan import LEARN_WEIGHTS
from mixmin.runs import stages
from mixmin.runs.release import fixed_weights
from mixmin.runs.results import write_learned
from mixmin.runs.run import ConfigLike, open_run
from mixmin.runs.scores import scores_of
from mixmin.runs.stage import open_stage
from mixmin.runs.weights import released_table
from mixmin.runs.weights_file import Table

__all__ = ["learn_weights"]


def learn_weights(
    config: ConfigLike, *, scores: str | os.PathLike[str] | None = None, rerun: bool = False
) -> Table:
    """Write the release's weights.json, and return its weights by output and source.

    Args:
        config: a `Config`, a dict of its keys, or the path of its file.
        scores: a table of log-likelihoods by unit, to use in place of the proxies and the private data.
        rerun: run again, with new noise and a new charge.
    """
    with open_run(config, rerun=rerun, defaults={} if scores is None else FOR_OWN_SCORES) as run:
        given, given_sources = (None, None) if scores is None else scores_of(run, Path(scores))
        if run.config.mixture.method != "learned":
            return fixed_weights(run)
        with open_stage(
            run, stages.WEIGHTS if given is None else stages.weights_from(given), rerun=rerun
        ) as stage:
            if stage.pending:
                records, sources = stage.records, given_sources or run.task.sources
                values = run.task.score(records) if given is None else given.store[records.rows]
                reference = run.task.reference if given is None else None
                prior, (units, owners) = starting_weights(run.config.mixture, sources), records.units()
                with stage.charge() as budget:
                    learner = planned_learner(
                        run.config, run.task.likelihood, reference, prior, budget, len(units)
                    )
                    weights = descend(values, owners, key=budget.key(LEARN_WEIGHTS), **learner)
                    stage.save(as_table(weights, sources), write_learned)
        return released_table(run)


def planned_learner(
    config: Config,
    likelihood: Likelihood,
    reference: Reference | None,
    prior: Weights,
    budget: Budget,
    exact_units: int,
) -> dict[str, Any]:
    """The public arguments of `descend`, for the stage and for the audits alike."""
    noise = budget.mechanism(LEARN_WEIGHTS).noise_multiplier
    num_units = budget.expected_units(LEARN_WEIGHTS, exact_units)
    kind: dict[str, Any] = {"likelihood": likelihood, "rule": config.mixture.rule, "num_units": num_units}
    kind["reference"] = reference
    mu = 1 / noise if noise else math.inf
    mechanism = plan_learner(mu, num_outputs=prior.shape[0], num_sources=prior.shape[1], **kind)
    return kind | {"mechanism": mechanism, "prior": prior}

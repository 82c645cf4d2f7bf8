"""Random mixture search, with its selection paid for."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from experiments.harness.bench import Bench, Changes, Figures, fixed_at, model_of, varied
from mixmin.config.schema import Config
from mixmin.data.records import Records
from mixmin.data.sources import Sources, Weights
from mixmin.mixture.priors import as_table
from mixmin.privacy.accounting import budget_mu
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.plan import Query, run_epsilon
from mixmin.privacy.selection import choose_best, plan_selection
from mixmin.runs.folder import BACKBONE
from mixmin.runs.run import Run
from mixmin.tasks.objectives.classes import brier_scores

NUM_CANDIDATES = 12
# From nearly one source to nearly all.
_CONCENTRATIONS = (0.1, 0.3, 1.0)


def searched(bench: Bench, config: Config, num_candidates: int = NUM_CANDIDATES) -> Changes:
    """Pretrain on random mixtures, and keep for each output the one with the least private loss.

    The choice gets what the learner gets: the whole budget, on the share `split.weights` of the units, which
    finetuning then goes without.
    """
    held_out = {"mixture.method": "uniform", "split.validation": config.split.weights}
    search = partial(_search, bench, num_candidates)
    return held_out | dict(fixed_at(bench.once(varied(config, held_out), f"{num_candidates}", search)))


def _search(bench: Bench, num_candidates: int, run: Run) -> Figures:
    config, sources = run.config, run.task.sources
    records = run.partition(run.private_data.records, "validation")
    candidates = _draw(sources, num_candidates, config.seed)
    losses = []
    for candidate in candidates:
        with bench.open(varied(config, fixed_at(as_table(candidate, sources)))) as trial:
            bench.pretrain(trial)
            losses.append(_losses(trial, records))

    epsilon, delta = config.privacy.epsilon, config.privacy.delta
    mechanism = plan_selection(budget_mu(epsilon, delta) / np.sqrt(len(sources.outputs)))
    choice = Query("choose", "validation", run.plan.split["validation"], mechanism)
    assert run_epsilon([*[choice] * len(sources.outputs), *run.plan.queries], delta) <= epsilon
    key, unit_indices = SecretKey.insecure(config.seed), records.units()[1]
    best = [
        choose_best(
            cells, unit_indices, what_if=what_if, mechanism=mechanism, key=key.derive(f"choose {output}")
        ).best
        for output, (cells, what_if) in zip(sources.outputs, np.transpose(losses, (1, 3, 2, 0)), strict=True)
    ]
    return dict(as_table(candidates[best, np.arange(len(best))], sources))


def _draw(sources: Sources, count: int, seed: int) -> Weights:
    """[candidates, outputs, sources]. The first candidates do not depend on how many there are."""
    concentrations = np.resize(_CONCENTRATIONS, count)[:, None, None]
    masses = np.random.default_rng(seed).gamma(concentrations, size=(count, *sources.offered.shape))
    masses = (masses + np.finfo(float).tiny) * sources.offered
    return np.asarray(masses / masses.sum(axis=2, keepdims=True))


def _losses(run: Run, records: Records[Any]) -> NDArray[np.float64]:
    """[outputs of the mixture, records, 2]: `Task.losses` under the run's backbone."""
    model = model_of(run, BACKBONE)
    if len(run.task.sources.outputs) == 1:
        return run.task.losses(model, records)[None]
    columns = zip(run.task.apply(model, records).T, records.labels.T, strict=True)
    return np.array([brier_scores(p[:, None], y[:, None], exclusive=False) for p, y in columns])

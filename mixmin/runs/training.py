"""Training a task's model as a run's config asks. The stages, their trials and the audits all come here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mixmin.config.sections import Finetune, Pretrain
from mixmin.data.records import Records
from mixmin.data.sources import Weights
from mixmin.privacy.budget import Budget
from mixmin.privacy.clipping import ModelCheck
from mixmin.privacy.plan import FINETUNE, REFIT
from mixmin.runs.run import Run
from mixmin.training.checkpoint import Checkpoint
from mixmin.training.jobs import Finetuning
from mixmin.training.plain import train_on_mixture
from mixmin.training.private import check_job, train_privately
from mixmin.training.steps import Audit


def pretrain_model(
    run: Run, model: Any, weights: Weights, settings: Pretrain, checkpoint: Checkpoint | None = None
) -> None:
    if settings.steps and (job := run.task.pretraining(model, weights)):
        train_on_mixture(job, settings, seed=run.config.seed, ranks=run.ranks, checkpoint=checkpoint)
    run.task.join_sources(model, weights)


def try_finetuning(run: Run, model: Any, weights: Weights, records: Records[Any] | None = None) -> ModelCheck:
    """Refuse, on public records, a model that finetuning or the refit of its head would refuse. The features
    of `records` are cached now, before any charge."""
    count = (run.config.private.num_units or 0) if records is None else len(records)
    if run.config.finetune.refit_share:
        refit = _for_refitting(run)
        check_job(refit.task.finetuning(run.task.initial_model(), weights), refit.config, run.ranks, count)
    check = check_job(job := run.task.finetuning(model, weights), run.config, run.ranks, count)
    if records is not None:
        job.examples(records)
    return check


def finetune_model(
    run: Run,
    model: Any,
    weights: Weights,
    records: Records[Any],
    budget: Budget,
    *,
    checkpoint: Checkpoint | None = None,
    audit: Audit | None = None,
) -> None:
    """All that finetuning does to a model that has passed `try_finetuning`, without the ledger and the
    files."""
    run.task.learn_encoding(model, records, budget)
    train_jobs(run, lambda phase: phase.task.finetuning(model, weights), records, budget, checkpoint, audit)


def train_jobs(
    run: Run,
    job_of: Callable[[Run], Finetuning],
    records: Records[Any],
    budget: Budget,
    checkpoint: Checkpoint | None = None,
    audit: Audit | None = None,
) -> None:
    """That of finetuning, and then any refit of the head."""
    num_units = budget.expected_units(FINETUNE, len(records.units()[0]))
    phases = {FINETUNE: run} | ({REFIT: _for_refitting(run)} if run.config.finetune.refit_share else {})
    for name, phase in phases.items():
        job, own = job_of(phase), checkpoint if name == FINETUNE else None
        train_privately(
            job,
            job.examples(records),
            budget,
            name,
            num_units,
            phase.config,
            run.ranks,
            checkpoint=own,
            audit=audit,
        )


def _for_refitting(run: Run) -> Run:
    kept = run.config.finetune.model_dump(include={"clip_norm", "class_weights", "max_records_per_unit"})
    return replace(run, config=run.config.model_copy(update={"finetune": Finetune(method="head", **kept)}))

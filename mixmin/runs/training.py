"""Training a task's model as a run's config asks. The stages, their trials and the audits all come here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from mixmin.config.schema import Finetune, Pretrain
from mixmin.data.records import Records
from mixmin.data.sources import Weights
from mixmin.privacy.budget import Budget
from mixmin.privacy.clipping import ModelCheck
from mixmin.privacy.dp_sgd import UnitExamples
from mixmin.privacy.plan import FINETUNE, RANGES, REFIT
from mixmin.runs.weights import mixture_weights
from mixmin.training.checkpoint import Checkpoint
from mixmin.training.jobs import Finetuning
from mixmin.training.plain import train_on_mixture
from mixmin.training.private import CheckedJob, check_job
from mixmin.training.steps import Audit

if TYPE_CHECKING:
    from mixmin.runs.run import Run
    from mixmin.runs.stage import Stage


def pretrain_model(
    run: Run, model: Any, weights: Weights, settings: Pretrain, checkpoint: Checkpoint | None = None
) -> None:
    if settings.steps and (job := run.task.pretraining(model, weights)):
        train_on_mixture(
            job,
            run.task.sources,
            weights,
            settings,
            seed=run.config.seed,
            ranks=run.ranks,
            checkpoint=checkpoint,
        )


def check_finetuning(run: Run, new_model: Callable[[], Any], weights: Weights) -> ModelCheck:
    """Refuse, on public records, a model that finetuning or the refit of its head would refuse."""
    phases = [run, _for_refitting(run)] if run.config.finetune.refit_share else [run]
    jobs = (phase.task.finetuning(new_model(), weights) for phase in phases)
    first, *_ = (check_job(job, run.config, run.ranks, run.config.private.num_units or 0) for job in jobs)
    return first


@dataclass(frozen=True)
class Finetuner:
    """All that finetuning does to the model, without the ledger and the files."""

    run: Run
    job_of: Callable[[Run], Finetuning]
    records: Records[Any]
    trainer: CheckedJob
    examples: UnitExamples

    @classmethod
    def prepare(cls, run: Run, job_of: Callable[[Run], Finetuning], records: Records[Any]) -> Self:
        trainer = CheckedJob.prepare(job_of(run), run.config, run.ranks, len(records))
        return cls(run, job_of, records, trainer, trainer.job.examples(records))

    @classmethod
    def of_stage(cls, stage: Stage, model: Any) -> Self:
        """It refuses, before the charge, a model that either phase would refuse."""
        run, weights = stage.run, mixture_weights(stage.run)
        if run.config.finetune.refit_share:
            check_finetuning(run, lambda: run.task.load(run.backbone), weights)
        return cls.prepare(run, lambda phase: phase.task.finetuning(model, weights), stage.records)

    def train(
        self, budget: Budget, *, checkpoint: Checkpoint | None = None, audit: Audit | None = None
    ) -> None:
        num_units = budget.expected_units(FINETUNE, len(self.examples.tags))
        ready = self
        if buy_ranges := self.trainer.job.buy_ranges:
            # The next job must find the model as this one did, without its adapters.
            self.trainer.job.finish()
            buy_ranges(self.records, budget.mechanism(RANGES), budget.key(RANGES))
            ready = self.prepare(self.run, self.job_of, self.records)
        ready.trainer.train(ready.examples, budget, FINETUNE, num_units, checkpoint=checkpoint, audit=audit)
        ready.trainer.job.finish()
        if self.run.config.finetune.refit_share:
            head = self.prepare(_for_refitting(self.run), self.job_of, self.records)
            head.trainer.train(head.examples, budget, REFIT, num_units, audit=audit)
            head.trainer.job.finish()


def _for_refitting(run: Run) -> Run:
    kept = run.config.finetune.model_dump(include={"clip_norm", "class_weights", "max_records_per_unit"})
    return replace(run, config=run.config.model_copy(update={"finetune": Finetune(method="head", **kept)}))

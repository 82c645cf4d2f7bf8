"""DP-SGD: the one training loop, fed by the private gradient. `finetune` and the audits both come here."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from mixmin.config.schema import Config
from mixmin.privacy.accounting import epsilon_spent
from mixmin.privacy.budget import Budget
from mixmin.privacy.clipping import Clipper, ModelCheck, check_model
from mixmin.privacy.dp_sgd import UnitExamples, noisy_gradients
from mixmin.privacy.mechanism import GaussianMechanism, Observer
from mixmin.progress import Status
from mixmin.training.checkpoint import Checkpoint
from mixmin.training.jobs import Finetuning
from mixmin.training.loop import Schedule, train
from mixmin.training.ranks import Ranks
from mixmin.training.step_size import noise_tolerance, private_learning_rate


def spending(mechanism: GaussianMechanism, delta: float) -> Status:
    """Progress as steps and ε, never the private loss. Between the ends, ε is interpolated for show."""
    whole = epsilon_spent([mechanism], delta)
    if whole == math.inf:
        return lambda done: f"step {done}/{mechanism.steps}, NOT PRIVATE"
    return lambda done: f"step {done}/{mechanism.steps}, ε ≈ {whole * math.sqrt(done / mechanism.steps):.2f}"


@dataclass(frozen=True)
class CheckedJob:
    """A job that has been tried on public records, so that what can fail has failed before any charge."""

    job: Finetuning
    config: Config
    ranks: Ranks
    check: ModelCheck
    tolerance: float

    @classmethod
    def prepare(cls, job: Finetuning, config: Config, ranks: Ranks) -> CheckedJob:
        # Dropout would draw from torch's generator, which is no secret, and BatchNorm would mix records.
        job.module.eval()
        check = check_model(job.module, job.loss, job.public)
        measured = config.finetune.learning_rate is None and config.privacy.epsilon < math.inf
        tolerance = ranks.from_leader(lambda: noise_tolerance(job, config.seed)) if measured else math.inf
        return cls(job, config, ranks, check, tolerance)

    def learning_rate(self, mechanism: GaussianMechanism, expected_units: float) -> float:
        settings = self.config.finetune
        return settings.learning_rate or private_learning_rate(
            self.job,
            settings.optimizer,
            mechanism,
            clip_norm=settings.clip_norm,
            expected_units=expected_units,
            tolerance=self.tolerance,
        )

    def train(
        self,
        examples: UnitExamples,
        budget: Budget,
        name: str,
        expected_units: float,
        *,
        checkpoint: Checkpoint | None = None,
        observer: Observer | None = None,
    ) -> None:
        """Train the job's module in place. The caller then calls the job's `finish`.

        Guarantee: that of the budget's mechanism `name`, for the trained module, the checkpoints and all that
        `observer` sees, provided that `expected_units` is public.
        """
        job, settings, mechanism = self.job, self.config.finetune, budget.mechanism(name)
        clipper = Clipper(
            job.module,
            job.loss,
            clip_norm=settings.clip_norm if self.config.privacy.epsilon < math.inf else math.inf,
            physical_batch_size=job.physical_batch_size or self.config.compute.physical_batch_size,
            head=job.head,
            head_share=settings.head_clip_share,
            autocast=self.ranks.autocast,
        )

        def gradients(steps_taken: int) -> Iterator[torch.Tensor]:
            return noisy_gradients(
                budget,
                name,
                examples,
                clipper,
                expected_units,
                self.ranks,
                steps_taken=steps_taken,
                max_examples=settings.max_records_per_unit or job.max_examples,
                augmentations=settings.augmentations,
                observer=observer,
            )

        schedule = Schedule(
            mechanism.steps,
            self.learning_rate(mechanism, expected_units),
            settings.optimizer,
            averaging=settings.averaging,
            head=job.head,
            head_learning_rate=settings.head_learning_rate,
        )
        status = spending(mechanism, self.config.privacy.delta)
        train(job.module, gradients, schedule, title="Finetuning", status=status, checkpoint=checkpoint)

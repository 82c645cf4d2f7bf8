"""DP-SGD on a task's job: the head first, and then the rest. `finetune` and the audits both come here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mixmin.config.schema import Config
from mixmin.privacy.budget import Budget
from mixmin.privacy.clipping import Batch, Clipper, ModelCheck, check_model
from mixmin.privacy.dp_sgd import Rows, UnitExamples
from mixmin.storage import remove
from mixmin.training.backtrack import backtrack
from mixmin.training.checkpoint import Checkpoint, Tensors
from mixmin.training.head import HeadFit
from mixmin.training.jobs import Finetuning, LinearHead
from mixmin.training.loop import Schedule, trained_parameters
from mixmin.training.lora import keep_bf16
from mixmin.training.memory import activation_checkpointing, naming, rehearse
from mixmin.training.padding import cut_by_unit, cut_to_the_longest
from mixmin.training.ranks import Ranks
from mixmin.training.step_size import noise_tolerance, private_learning_rate
from mixmin.training.steps import VECTORS_AT_ONCE, Audit, Phase, PrivateSteps
from mixmin.training.stretch import calibrate
from mixmin.training.unit_sizes import NUM_BINS, bins, unit_sizes, weighings

# Shares of the steps.
_FOR_THE_SIZES, _FOR_THE_HEAD, _FOR_BACKTRACKING, _FOR_THE_TEMPERATURE = 0.02, 0.6, 0.04, 0.04


def check_job(job: Finetuning, config: Config, ranks: Ranks, num_examples: int) -> ModelCheck:
    """Refuse, on public records, a model that is unfit for private training or too large for the device."""
    # Dropout would draw from torch's generator, which is no secret, and BatchNorm would mix records.
    job.module.eval()
    if ranks.autocast:
        keep_bf16(job.module)
    with _within_memory(job, config):
        check = check_model(job.module, job.loss, job.public)
        if not job.linear_head or job.linear_head.encode:
            size = config.compute.physical_batch_size
            clipper = Clipper(
                job.module, job.loss, clip_norm=1, physical_batch_size=size, autocast=ranks.autocast
            )
            rehearse(clipper, job.public, num_examples * config.finetune.augmentations)
    return check


@contextmanager
def _within_memory(job: Finetuning, config: Config) -> Iterator[None]:
    with ExitStack() as settings:
        settings.enter_context(naming("compute.physical_batch_size", config.compute.physical_batch_size))
        if config.compute.activation_checkpointing:
            settings.enter_context(activation_checkpointing(job.module))
        yield


@dataclass(frozen=True)
class CheckedJob:
    """A job that has been tried on public records, so that what can fail has failed before any charge."""

    job: Finetuning
    config: Config
    ranks: Ranks
    check: ModelCheck
    features: Batch
    """The sample of the job's linear head."""

    @classmethod
    def prepare(cls, job: Finetuning, config: Config, ranks: Ranks, num_examples: int = 0) -> CheckedJob:
        check = check_job(job, config, ranks, num_examples)
        return cls(job, config, ranks, check, job.linear_head.sample() if job.linear_head else {})

    def train(
        self,
        examples: UnitExamples,
        budget: Budget,
        name: str,
        expected_units: float,
        *,
        checkpoint: Checkpoint | None = None,
        audit: Audit | None = None,
    ) -> None:
        """Train the job's module in place. The caller then calls the job's `finish`.

        Guarantee: that of the budget's mechanism `name`, for the trained module, the checkpoints and all that
        `audit` sees, provided that `expected_units` is public. A resumed run keeps a step's old answer or
        asks for it again, and never both.
        """
        job, head = self.job, self.job.linear_head
        steps = PrivateSteps(
            budget=budget,
            name=name,
            expected_units=expected_units,
            config=self.config,
            ranks=self.ranks,
            max_examples=self.config.finetune.max_records_per_unit or job.max_examples,
            audit=audit or Audit(),
            numbers=range(budget.mechanism(name).steps),
        )
        if job.fits_records and steps.left > 1:
            self._weigh_the_units(examples, steps, checkpoint)
        if head and not head.encode:
            rate = self.config.finetune.learning_rate
            fit = HeadFit(head, job.loss, self.features, steps)
            fit.run(examples, is_made_up=job.is_made_up, learning_rate=rate, checkpoint=checkpoint)
            return
        if head and head.encode and (count := steps.share(_FOR_THE_HEAD)):
            encoded = self._encoded(examples, head.encode)
            self._fit_the_head_first(head, encoded, steps.part(count), checkpoint)
        calibrating = (
            steps.share(_FOR_THE_TEMPERATURE) if head and not self.config.finetune.learning_rate else 0
        )
        with _within_memory(job, self.config):
            self._train_the_module(examples, steps, checkpoint, spare=calibrating)
        if head and head.encode and calibrating:
            calibrate(head, job.loss, self._encoded(examples, head.encode), steps.of_residuals)

    def _weigh_the_units(
        self, examples: UnitExamples, steps: PrivateSteps, checkpoint: Checkpoint | None
    ) -> None:
        """Buy the units' sizes with the first steps, and have all later steps fit the records."""
        head, first = self.job.linear_head, steps.part(max(steps.share(_FOR_THE_SIZES), 1))
        count, labels = first.left, head.base_rates.vectors if head and head.base_rates else None
        at_once = VECTORS_AT_ONCE if head and not head.encode else self.config.compute.physical_batch_size

        def measure() -> Tensors:
            sizes = unit_sizes(examples, labels, steps.max_examples, at_once)
            units = UnitExamples(examples.tags, np.arange(len(sizes)), lambda rows, _: {"sizes": sizes[rows]})
            return {"histogram": first.mean(units, lambda batch: bins(batch["sizes"]), NUM_BINS, count)}

        histogram = self._once(measure, checkpoint, ".sizes", later=[".head"])["histogram"]
        steps.weighing, steps.weighing_of_residuals = weighings(
            histogram, first.noise(count), first.noise(steps.left), head.layer.out_features if head else 1
        )

    def _fit_the_head_first(
        self, head: LinearHead, examples: UnitExamples, steps: PrivateSteps, checkpoint: Checkpoint | None
    ) -> None:
        def fit() -> Tensors:
            HeadFit(head, self.job.loss, self.features, steps).run(examples, is_made_up=self.job.is_made_up)
            return head.layer.state_dict()

        head.layer.load_state_dict(self._once(fit, checkpoint, ".head"))

    def _once(
        self,
        compute: Callable[[], Tensors],
        checkpoint: Checkpoint | None,
        suffix: str,
        later: Sequence[str] = (),
    ) -> Tensors:
        """Store a result beside the checkpoint, since that and the `later` ones follow from this very one."""
        if not checkpoint:
            return compute()
        stored = replace(checkpoint, path=checkpoint.path.with_suffix(suffix))
        if saved := stored.load():
            return saved[1]
        outdated = [checkpoint.path, *map(checkpoint.path.with_suffix, later)]
        self.ranks.from_leader(lambda: list(map(remove, outdated)))
        result = compute()
        if stored.writes:
            stored.save(0, result)
        return result

    def _train_the_module(
        self, examples: UnitExamples, steps: PrivateSteps, checkpoint: Checkpoint | None, spare: int
    ) -> None:
        job = replace(self.job, public=cut_to_the_longest(self.job.public, self.job.lengths))
        settings = self.config.finetune
        phase = Phase(
            module=job.module,
            loss=job.loss,
            examples=cut_by_unit(examples, job.lengths),
            physical_batch_size=self.config.compute.physical_batch_size,
            head=job.head,
            head_share=settings.head_clip_share,
            autocast=self.ranks.autocast,
        )
        searching = 0 if settings.learning_rate else steps.share(_FOR_BACKTRACKING)
        count = steps.left - searching - spare
        schedule = Schedule(
            count,
            settings.learning_rate or self._learning_rate(job, steps.noise(1), count),
            settings.optimizer,
            averaging=settings.averaging,
            head=job.head,
            head_learning_rate=settings.head_learning_rate,
            noise=settings.clip_norm * steps.noise(1),
        )
        start = [one.detach().clone() for one in trained_parameters(job.module).values() if searching]
        steps.train(phase, schedule, checkpoint)
        if searching:
            backtrack(phase, start, job.public, steps.part(searching))

    def _learning_rate(self, job: Finetuning, noise: float, count: int) -> float:
        settings = self.config.finetune
        tolerance = self.ranks.from_leader(lambda: noise_tolerance(job, self.config.seed)) if noise else 0.0
        return private_learning_rate(
            job,
            settings.optimizer,
            steps=count,
            noise=noise,
            clip_norm=settings.clip_norm,
            tolerance=tolerance,
        )

    def _encoded(self, examples: UnitExamples, encode: Callable[[Tensor], Tensor]) -> UnitExamples:
        """With features for inputs, and no augmentation."""
        at_once = self.config.compute.physical_batch_size

        def load(rows: Rows, draws: NDArray[np.float64]) -> Batch:
            parts = []
            for start in range(0, len(rows), at_once):
                batch = examples.load(rows[start : start + at_once], draws[start : start + at_once])
                parts.append(batch | {"inputs": encode(batch["inputs"])})
            return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

        return replace(examples, load=load, num_draws=0)

"""DP-SGD on a task's job: the head first, and then the rest. `finetune` and the audits both come here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mixmin.config.schema import Config
from mixmin.privacy.budget import Budget
from mixmin.privacy.clipping import Batch, Clipper, ModelCheck, check_model
from mixmin.privacy.dp_sgd import UnitExamples
from mixmin.storage import remove
from mixmin.training.checkpoint import Checkpoint, Tensors
from mixmin.training.head import asking, calibrate, fit_head
from mixmin.training.jobs import Finetuning, LinearHead, LossWithBaseline
from mixmin.training.line_search import backtrack
from mixmin.training.loop import Schedule, trained_parameters
from mixmin.training.lora import keep_bf16
from mixmin.training.memory import activation_checkpointing, dry_run, naming
from mixmin.training.padding import cut_inputs_by_unit, cut_to_the_longest
from mixmin.training.ranks import Ranks
from mixmin.training.step_size import loss_scale, noise_tolerance, private_learning_rate
from mixmin.training.steps import Audit, Gradient, PrivateSteps
from mixmin.training.unit_sizes import NUM_BINS, bins, unit_sizes, weighings

# Shares of the steps.
_FOR_THE_SIZES, _FOR_THE_HEAD, _FOR_BACKTRACKING, _FOR_THE_TEMPERATURE = 0.02, 0.6, 0.04, 0.04
_FOR_THE_SHAPE, _FOR_RECALIBRATING = 0.08, 0.12
_FEATURES_AT_ONCE = 8192


def check_job(job: Finetuning, config: Config, ranks: Ranks, num_examples: int) -> ModelCheck:
    """Refuse, on public records, a model that is unfit for private training or too large for the device."""
    with _training(job, config, ranks):
        check = check_model(job.module, job.loss, job.public)
        if not job.is_head_alone:
            size = config.compute.physical_batch_size
            clipper = Clipper(
                job.module, job.loss, clip_norm=1, physical_batch_size=size, autocast=ranks.autocast
            )
            dry_run(job.module, clipper, job.public, num_examples * config.finetune.augmentations)
    job.finish()
    return check


def train_privately(
    job: Finetuning,
    examples: UnitExamples,
    budget: Budget,
    name: str,
    expected_units: float,
    config: Config,
    ranks: Ranks,
    *,
    checkpoint: Checkpoint | None = None,
    audit: Audit | None = None,
) -> None:
    """Train the model of a job that has passed `check_job`, in place.

    Guarantee: that of the budget's mechanism `name`, for the model, the checkpoints and all that `audit`
    sees, provided that `expected_units` is public. A resumed run keeps a step's old answer or asks for it
    again, and never both.
    """
    head, settings, count = job.linear_head, config.finetune, budget.mechanism(name).steps
    steps = PrivateSteps(
        budget=budget,
        name=name,
        examples=examples,
        expected_units=expected_units,
        config=config,
        ranks=ranks,
        unspent=list(range(count)),
        total=count,
        max_examples=settings.max_records_per_unit or job.max_examples,
        audit=audit or Audit(),
    )
    with _training(job, config, ranks):
        if job.fits_records:
            steps = _weighed(job, steps, checkpoint)
        with _fitting_the_baseline(head, steps.of_residuals, checkpoint):
            if head and job.is_head_alone:
                fit_head(head, _features(head, steps), head.sample(), steps, settings)
            else:
                if head and (first := steps.part(_FOR_THE_HEAD / (2 if job.has_new_body else 1))):
                    _fit_the_head_first(head, first, checkpoint)
                last = steps.part(_FOR_THE_TEMPERATURE * bool(head and not settings.learning_rate), last=True)
                _train_the_module(job, steps, checkpoint, is_tempered=bool(last))
                if head and last:
                    calibrate(head, _features(head, last), last.of_residuals)
    job.finish()


@contextmanager
def _training(job: Finetuning, config: Config, ranks: Ranks) -> Iterator[None]:
    # Dropout would draw from torch's generator, which is no secret, and BatchNorm would mix records.
    job.module.eval()
    with ExitStack() as settings:
        settings.enter_context(naming("compute.physical_batch_size", config.compute.physical_batch_size))
        if ranks.autocast and not job.is_head_alone:
            keep_bf16(job.module)
        if config.compute.activation_checkpointing and not job.is_head_alone:
            settings.enter_context(activation_checkpointing(job.module))
        yield


def _weighed(job: Finetuning, steps: PrivateSteps, checkpoint: Checkpoint | None) -> PrivateSteps:
    """Measure the units' sizes with the first steps, and have all later steps fit the records."""
    if not (first := steps.part(max(_FOR_THE_SIZES, 1 / steps.total))):
        return steps
    head, examples, noise, whole_noise = job.linear_head, steps.examples, first.noise(), steps.noise()
    labels = head.base_rates.vectors if head and head.base_rates else None

    def measure() -> Tensors:
        sizes = unit_sizes(examples, labels, steps.max_examples, _at_once(job.linear_head, steps))
        units = replace(first, examples=replace(examples, owners=np.arange(len(sizes))))
        return {"histogram": units.mean(lambda batch: bins(batch["sizes"]), NUM_BINS, {"sizes": sizes})}

    histogram = _once(measure, steps.ranks, checkpoint, ".sizes", later=[".baseline", ".head"])["histogram"]
    of_all, of_residuals = weighings(histogram, noise, whole_noise, head.layer.out_features if head else 1)
    return replace(steps, weighing=of_all, weighing_of_residuals=of_residuals)


@contextmanager
def _fitting_the_baseline(
    head: LinearHead | None, steps: PrivateSteps, checkpoint: Checkpoint | None
) -> Iterator[None]:
    """Before the block and after it, where the loss has one."""
    if not (head and isinstance(loss := head.loss, LossWithBaseline)):
        yield
        return
    first, last = steps.part(_FOR_THE_SHAPE * (not loss.has_shape)), steps.part(_FOR_RECALIBRATING, last=True)

    def shape() -> Tensors:
        loss.fit_shape(asking(head, _features(head, first), first))
        return {"baseline": loss.baseline}

    if first:
        loss.baseline = _once(shape, steps.ranks, checkpoint, ".baseline", later=[".head"])["baseline"].cpu()
    yield
    head.learned.update(loss.recalibrate(asking(head, _features(head, last), last)))


def _fit_the_head_first(head: LinearHead, steps: PrivateSteps, checkpoint: Checkpoint | None) -> None:
    automatic = steps.config.finetune.model_copy(update={"learning_rate": None, "optimizer": None})

    def fit() -> Tensors:
        fit_head(head, _features(head, steps), head.sample(), steps, automatic)
        return head.layer.state_dict()

    head.layer.load_state_dict(_once(fit, steps.ranks, checkpoint, ".head"))


def _train_the_module(
    job: Finetuning, steps: PrivateSteps, checkpoint: Checkpoint | None, *, is_tempered: bool
) -> None:
    job, config = replace(job, public=cut_to_the_longest(job.public, job.lengths)), steps.config
    steps = replace(steps, examples=cut_inputs_by_unit(steps.examples, job.lengths))
    settings = config.finetune
    search = steps.part(_FOR_BACKTRACKING * (not settings.learning_rate), last=True)
    optimizer, noise, rate = settings.optimizer or "adam", steps.noise(1), settings.learning_rate
    if not rate:
        tolerance = steps.ranks.from_leader(lambda: noise_tolerance(job, config.seed)) if noise else 0.0
        rate = private_learning_rate(
            job, optimizer, steps=len(steps), noise=noise, clip_norm=settings.clip_norm, tolerance=tolerance
        )
    schedule = Schedule(
        len(steps),
        rate,
        optimizer,
        averaging=settings.averaging,
        head=job.head,
        head_learning_rate=settings.head_learning_rate,
        noise=settings.clip_norm * noise,
    )
    loss = job.loss
    if job.linear_head and noise and not settings.learning_rate:
        scale = settings.clip_norm * steps.ranks.from_leader(lambda: loss_scale(job))
        loss = lambda module, batch: scale * job.loss(module, batch)  # noqa: E731
    initial = [one.detach().clone() for one in trained_parameters(job.module).values() if search]
    steps.train(job.module, Gradient(steps.examples, job.module, loss, job.head), schedule, checkpoint)
    if search:
        backtrack(job, initial, search, is_tempered=is_tempered)


def _at_once(head: LinearHead | None, steps: PrivateSteps) -> int:
    return _FEATURES_AT_ONCE if head and not head.encode else steps.config.compute.physical_batch_size


def _features(head: LinearHead, steps: PrivateSteps) -> Batch:
    """All examples in memory, with features for inputs, and no augmentation."""
    examples, held = steps.examples, dict[str, Tensor]()
    for rows, batch in replace(examples, num_draws=0).in_blocks(_at_once(head, steps)):
        for name, values in (
            batch | {"inputs": head.encode(batch["inputs"])} if head.encode else batch
        ).items():
            if name not in held:
                held[name] = torch.empty(len(examples.owners), *values.shape[1:], dtype=values.dtype)
            held[name][rows[0] : rows[-1] + 1] = values
    return held or {name: values[:0] for name, values in head.sample().items()}


def _once(
    compute: Callable[[], Tensors],
    ranks: Ranks,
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
    ranks.from_leader(lambda: list(map(remove, outdated)))
    result = compute()
    if stored.writes:
        stored.save(0, result)
    return result

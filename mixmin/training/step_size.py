"""Step sizes that need no tuning, since tuning on private data costs privacy.

Where noise outweighs the gradient, Adam moves every weight by about its step size at random, so T steps add
Gaussian noise of scale `learning_rate × √T` to the model. We measure on public data what such noise does to
the loss, and allow as much of it as the private signal is likely to repay.
"""

from __future__ import annotations

import math
import statistics

import torch

from mixmin.config.sections import Optimizer
from mixmin.training.head_rate import MOST_SCALE, balance
from mixmin.training.jobs import Finetuning, Job
from mixmin.training.line_search import mean_curvatures
from mixmin.training.loop import MOMENTUM, trained_parameters

_MEASURED_RISE, _MEASURED_DRIFT = 0.1, 0.5
_DIRECTIONS = 2
_SEARCH_STEPS, _RECORDS_FOR_THE_SCALE = 6, 8
# In a quadratic model the best drift grows in proportion to the signal-to-noise ratio, units × μ. At this
# ratio we allow the drift that raises the loss by `_MEASURED_RISE`.
_BREAK_EVEN_RATIO = 500.0
_SGD_OVER_ADAM = 30.0
# In tolerances. A language model's is far looser, since its loss is so high.
_MOST_DRIFT = 2.5
_MOST_SCALE_OF_CLASSES = 25.0


def plain_learning_rate(job: Job, optimizer: Optimizer) -> float:
    return job.learning_rate * (1.0 if optimizer == "adam" else _SGD_OVER_ADAM)


def private_learning_rate(
    job: Finetuning, optimizer: Optimizer, *, steps: int, noise: float, clip_norm: float, tolerance: float
) -> float:
    """From public values alone. `noise` is a step's for a clip norm of 1, and `tolerance` is the job's."""
    if not noise:
        return plain_learning_rate(job, optimizer)
    drift = tolerance * math.sqrt(steps) / noise / _BREAK_EVEN_RATIO
    # Adam divides the signal by the noise, so the best rate is often above the one without privacy.
    most = max(job.learning_rate, _MOST_DRIFT * bool(job.linear_head) * tolerance / math.sqrt(steps))
    adam_rate = min(drift / math.sqrt(steps), most)
    if optimizer == "adam":
        return adam_rate
    # Adam divides by the size of a gradient's entries, which is the noise's or, at most, the clip norm's.
    num_parameters = sum(parameter.numel() for parameter in trained_parameters(job.module).values())
    return adam_rate * (1 - MOMENTUM) / (clip_norm * math.hypot(noise, 0.1 / math.sqrt(num_parameters)))


def loss_scale(job: Finetuning) -> float:
    """A factor on the loss under which only a record's residual is clipped, and not its whole gradient.

    Otherwise each of the many who lack a rare outcome would pull as hard as one who has it, and training
    would be spent on making it rarer. Balanced classes lose nothing by clipping, and get a larger factor.
    """
    assert job.linear_head is not None
    parameters, norms = list(trained_parameters(job.module).values()), []
    batch = {
        name: value[:_RECORDS_FOR_THE_SCALE].to(parameters[0].device) for name, value in job.public.items()
    }
    with torch.no_grad():
        outputs = job.module(batch["inputs"])
    for at, inputs in enumerate(batch["inputs"].split(1)):
        with torch.enable_grad():
            gradients = torch.autograd.grad(
                job.module(inputs)[0, at % outputs.shape[1]], parameters, allow_unused=True
            )
        norms.append(math.hypot(*(float(one.norm()) for one in gradients if one is not None)))
    curvatures = mean_curvatures(
        job.loss, {name: value.cpu() for name, value in batch.items()}, outputs.cpu()
    )
    norm = statistics.median(norms)
    # A regression whose residuals were all clipped would fit the median.
    most = 1 + MOST_SCALE if job.linear_head.is_regression else _MOST_SCALE_OF_CLASSES
    factor = most ** (balance(curvatures, is_softmax=job.linear_head.is_softmax) ** 2)
    return factor / norm if 0 < norm < math.inf else 1.0


@torch.no_grad()
def noise_tolerance(job: Finetuning, seed: int) -> float:
    """The scale of Gaussian noise on the trained weights that raises the public loss by a tenth."""
    parameters = list(trained_parameters(job.module).values())
    originals = [parameter.clone() for parameter in parameters]
    batch = {name: value.to(parameters[0].device) for name, value in job.public.items()}

    # Made-up labels say nothing, so there the noise may move the outputs by a fixed amount.
    outputs = job.module(batch["inputs"]) if job.is_made_up and job.linear_head else None

    def loss_at(scale: float, direction: int) -> float:
        generator = torch.Generator().manual_seed(seed + direction)
        for parameter, original in zip(parameters, originals, strict=True):
            parameter.copy_(original + scale * torch.randn(original.shape, generator=generator).to(original))
        if outputs is not None:
            return float((job.module(batch["inputs"]) - outputs).square().mean())
        return float(job.loss(job.module, batch).float().mean())

    start = loss_at(0.0, 0)
    # A start that fits its public records very well would otherwise bear no noise at all.
    wanted = _MEASURED_RISE * max(start, 0.2) if outputs is None else _MEASURED_DRIFT**2
    scale = 5 * job.learning_rate
    for _ in range(_SEARCH_STEPS):
        # Opposite directions cancel the gradient's share, which is luck, and leave the curvature's.
        losses = [loss_at(sign * scale, direction) for direction in range(_DIRECTIONS) for sign in (-1, 1)]
        excess = (sum(losses) / len(losses) - start) / wanted
        excess = min(max(excess, 1 / 16), 64) if math.isfinite(excess) else 64
        scale /= math.sqrt(excess)
        if 0.5 < excess < 2:
            break
    loss_at(0.0, 0)
    return scale

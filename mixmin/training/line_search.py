"""Private line searches: along a change to a head's outputs, in their level, and back along all of
training."""

from __future__ import annotations

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mixmin.privacy.clipping import Batch, Loss, each_record
from mixmin.privacy.clipping.batches import padded
from mixmin.privacy.clipping.model_loss import count_records
from mixmin.training.jobs import Finetuning
from mixmin.training.loop import trained_parameters
from mixmin.training.steps import PrivateSteps

LEAST_SCALE = 0.1
"""Of a whole head, which then still ranks records as it did."""

_TRIED = np.array([0.3, 0.55, 0.8, 1.15, 1.7, 2.6])
_CHOICES, _SCALES = np.linspace(0, 4, 401), np.geomspace(0.2, 20, 21)
_LEVEL_IN_DOUBT = 0.15
_SHARES_KEPT, _CLIPPED_AT_DEVIATIONS = (0.0, 0.4, 1.0), 2.0
_TEMPERED = (1.0, 0.5, 0.25)
_IDENTITY = nn.Identity()


def best_scale(steps: PrivateSteps, loss: Loss, records: Batch, *, usual: float) -> float:
    """The multiple of the records' "change" that, added to their "outputs", gives the least loss.

    One query gives the loss's derivative at several multiples. Each record counts as if its largest change
    were 1, so that little is clipped. Where noise leaves the answer in doubt, it is shrunk to `usual`.
    """

    def derivatives(batch: Batch) -> Tensor:
        outputs, change = batch["outputs"], batch["change"]
        along = change / change.abs().amax(dim=1, keepdim=True).clamp(min=1e-6) / math.sqrt(len(_TRIED))
        tried = (residuals(loss, batch, outputs + float(scale) * change) for scale in _TRIED)
        return torch.stack([(one * along).sum(dim=1) for one in tried], dim=1)

    variance = 3 * steps.noise() ** 2 / len(_TRIED)
    curve = _fitted(steps.mean(derivatives, len(_TRIED), records).numpy())
    best = float(_CHOICES[np.argmin(np.cumsum(curve))])
    slope = max(float(np.interp(2 * usual, _CHOICES, curve) - np.interp(usual / 2, _CHOICES, curve)), 0.0)
    return best + (usual - best) * variance / (variance + slope**2) if variance else best


def best_level(steps: PrivateSteps, loss: Loss, records: Batch, curvatures: Tensor) -> Tensor:
    """A Newton step in the bias of the records' "outputs", shrunk as far as it may be noise."""
    rate = steps.mechanism.sample_rate
    variances = steps.noise() ** 2 + curvatures * (1 - rate) / (rate * len(steps) * steps.expected_units)
    mean = steps.mean(lambda batch: residuals(loss, batch, batch["outputs"]), len(curvatures), records)
    return -mean * curvatures / (curvatures**2 + variances / _LEVEL_IN_DOUBT**2)


@torch.no_grad()
def backtrack(job: Finetuning, initial: list[Tensor], steps: PrivateSteps, *, is_tempered: bool) -> None:
    """Keep the share of the way from the `initial` weights with the least private loss, so that training
    which did more harm than good is taken back.

    Clipping leaves a better model too sure, and so with a higher loss. Where a temperature will follow, each
    share is judged at its best one.
    """
    parameters, ranks = list(trained_parameters(job.module).values()), steps.ranks
    ends, at_once = [parameter.clone() for parameter in parameters], steps.config.compute.physical_batch_size
    scales = _TEMPERED if is_tempered else (1.0,)

    def move_to(share: float) -> None:
        for parameter, first, last in zip(parameters, initial, ends, strict=True):
            torch.lerp(first, last, share, out=parameter)

    def losses(batch: Batch) -> Tensor:
        if not is_tempered:
            return job.loss(job.module, batch)[:, None]
        outputs = job.module(batch["inputs"])
        return torch.stack([loss_of_outputs(job.loss, batch, scale * outputs) for scale in scales], dim=1)

    def rises(batch: Batch) -> Tensor:
        count, batch = count_records(batch), padded(batch, ranks.padding(at_once))
        batch, found = {name: value.to(ranks.device) for name, value in batch.items()}, []
        for share in _SHARES_KEPT:
            move_to(share)
            found.append(each_record(job.module, losses, batch)[:count].float().cpu())
        return torch.cat(found[1:], dim=1) - found[0][:, :1]

    usual = ranks.from_leader(lambda: float(rises(job.public).square().sum(dim=1).mean().sqrt()))
    size = _CLIPPED_AT_DEVIATIONS * usual if 0 < usual < math.inf else 1.0
    mean = steps.mean(lambda batch: rises(batch) / size, len(_SHARES_KEPT[1:]) * len(scales))
    move_to(_SHARES_KEPT[int(torch.cat([torch.zeros(1), mean.view(-1, len(scales)).amin(dim=1)]).argmin())])


def _fitted(derivatives: NDArray[np.float32]) -> NDArray[np.float64]:
    """At each choice. A classifier's derivative levels off, and a regression's is straight."""
    fits = []
    for scale in _SCALES:
        line = np.polyfit(np.exp(-_TRIED / scale), derivatives, 1)
        misfit = np.square(np.polyval(line, np.exp(-_TRIED / scale)) - derivatives).sum()
        fits.append((misfit, np.polyval(line, np.exp(-_CHOICES / scale))))
    return np.asarray(min(fits, key=lambda fit: fit[0])[1])


def loss_of_outputs(loss: Loss, batch: Batch, outputs: Tensor) -> Tensor:
    return loss(_IDENTITY, batch | {"inputs": outputs})


def residuals(loss: Loss, batch: Batch, outputs: Tensor) -> Tensor:
    """The loss's derivatives in the outputs."""
    with torch.enable_grad():
        outputs = outputs.detach().requires_grad_()
        return torch.autograd.grad(loss_of_outputs(loss, batch, outputs).sum(), outputs)[0]


def mean_curvatures(loss: Loss, batch: Batch, outputs: Tensor) -> Tensor:
    """The loss's mean second derivative in each output, by Hutchinson's estimate."""
    signs = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0)).sign()
    with torch.enable_grad():
        outputs = outputs.detach().nan_to_num().requires_grad_()
        total = loss_of_outputs(loss, batch, outputs).sum()
        first = torch.autograd.grad(total, outputs, create_graph=True)[0]
        return (torch.autograd.grad(first, outputs, signs)[0] * signs).mean(dim=0).clamp(min=1e-3)

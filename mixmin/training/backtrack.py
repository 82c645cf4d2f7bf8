"""A line search at the end of DP-SGD, so that training which did more harm than good is taken back."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from mixmin.privacy.clipping import Batch, each_record
from mixmin.privacy.clipping.batches import padded
from mixmin.privacy.clipping.model_loss import count_records
from mixmin.training.loop import trained_parameters
from mixmin.training.steps import Phase, PrivateSteps

_SHARES_KEPT = (0.0, 0.4, 1.0)
_CLIPPED_AT_DEVIATIONS = 2.0


@torch.no_grad()
def backtrack(phase: Phase, start: list[Tensor], public: Batch, steps: PrivateSteps) -> None:
    """Keep the share of the way from `start` with the least private loss, as the steps that are left tell."""
    parameters, device = list(trained_parameters(phase.module).values()), steps.ranks.device
    ends = [parameter.clone() for parameter in parameters]

    def move_to(share: float) -> None:
        for parameter, first, last in zip(parameters, start, ends, strict=True):
            torch.lerp(first, last, share, out=parameter)

    @torch.no_grad()
    def rises(batch: Batch) -> Tensor:
        count, batch = count_records(batch), padded(batch, steps.ranks.padding(phase.physical_batch_size))
        batch, losses = {name: value.to(device) for name, value in batch.items()}, []
        for share in _SHARES_KEPT:
            move_to(share)
            losses.append(each_record(phase.module, partial(phase.loss, phase.module), batch)[:count].float())
        return torch.stack(losses[1:], dim=1) - losses[0][:, None]

    def usual_size() -> float:
        return float(rises(public).square().sum(dim=1).mean().sqrt())

    size, count = _CLIPPED_AT_DEVIATIONS * steps.ranks.from_leader(usual_size), steps.left
    size = size if 0 < size < math.inf else 1.0
    mean = steps.mean(
        phase.examples,
        lambda batch: rises(batch) / size,
        len(_SHARES_KEPT) - 1,
        count,
        phase.physical_batch_size,
    )
    move_to(_SHARES_KEPT[int(torch.cat([torch.zeros(1), mean]).argmin())])

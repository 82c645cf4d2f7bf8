"""A baseline hazard that is constant in pieces, the loss under it, and how private records correct it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from mixmin.privacy.clipping import Batch
from mixmin.tasks.base import Array
from mixmin.tasks.supervised.interfaces import Description
from mixmin.training.jobs import Ask, LossWithBaseline

# Of a cumulative hazard's logarithm.
_IN_DOUBT, _UNKNOWN = 0.3, 1.5
_ROUNDS, _EARLY, _SHAPES = 2, 8.0, (0.3, 2.5)
_STEEPEST, _MOST_EXPECTED = 10.0, 4.0


@dataclass(frozen=True)
class Baseline:
    """The cumulative hazard, which is straight between these times."""

    times: Array
    cumulative: Array

    def at(self, times: Array | tuple[float, ...]) -> Array:
        return np.interp(times, self.times, self.cumulative)

    @classmethod
    def of(cls, description: Description) -> Baseline:
        return cls(*(np.array(description["baseline"][key]) for key in ("times", "cumulative")))

    def described(self) -> Description:
        return {"baseline": {"times": self.times.tolist(), "cumulative": self.cumulative.tolist()}}


class HazardLoss(LossWithBaseline):
    """Half the negative log-likelihood, whose gradients and curvature are then near the logistic loss's.

    A batch's "hazard" is the first baseline's at the end of each follow-up, and so stands for the time.
    """

    def __init__(self, first: Baseline, horizons: tuple[float, ...], *, has_shape: bool) -> None:
        self._first, self._horizons, self.has_shape = first, horizons, has_shape
        self.baseline = torch.from_numpy(first.cumulative)

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        outputs, hazards = model(batch["inputs"]), self._hazards(batch)
        # Past a cumulative hazard that next to nobody survives, the loss goes on straight.
        capped = torch.minimum(outputs, (_MOST_EXPECTED / hazards.clamp(min=1e-6)).log())
        losses: Tensor = hazards * capped.exp() * (1 + outputs - capped) - batch["event"] * outputs
        return losses.sum(dim=1) / 2

    def fit_shape(self, ask: Ask) -> None:
        """Weibull's, through an early time and the last horizon. A wrong shape would bias the outputs."""
        last, power, level = self._horizons[-1], 1.0, float(self._now.at(self._horizons)[-1])
        for left in range(_ROUNDS, 0, -1):
            (early, late), trust = self._misfit(
                ask, (last / _EARLY, last), 1 / left, _UNKNOWN * left / _ROUNDS
            )
            power = float(np.clip(power + trust[0] * (late - early) / math.log(_EARLY), *_SHAPES))
            level *= math.exp(trust[1] * late)
            self.baseline = torch.from_numpy(level * (self._first.times / last) ** power)

    def recalibrate(self, ask: Ask) -> Description:
        """Move each horizon's cumulative hazard, until the mean risk is the observed one."""
        for left in range(_ROUNDS, 0, -1):
            misfit, trust = self._misfit(ask, self._horizons, 1 / left, _IN_DOUBT * math.sqrt(left / _ROUNDS))
            before, own = self._now.at(self._horizons), self.baseline.numpy()
            after = np.maximum.accumulate(before * np.exp(trust * misfit))
            self.baseline = torch.from_numpy(
                np.interp(own, [0, *before], [0, *after]) * np.maximum(own / before[-1], 1)
            )
        return self._now.described()

    @property
    def _now(self) -> Baseline:
        return Baseline(self._first.times, self.baseline.numpy())

    def _hazards(self, batch: Batch) -> Tensor:
        first, given = torch.from_numpy(self._first.cumulative), batch["hazard"]
        starts, widths, slopes = (
            one.to(given) for one in (first[:-1], first.diff(), self.baseline.diff() / first.diff())
        )
        return (torch.minimum((given - starts).clamp(min=0), widths) * slopes).sum(dim=1, keepdim=True)

    def _misfit(self, ask: Ask, times: tuple[float, ...], share: float, doubt: float) -> tuple[Array, Array]:
        """At each time, the logarithm of the observed cumulative hazard over the predicted one, and how far
        to trust that. A record that was censored earlier counts with the risk that was left to it (Efron,
        1967)."""
        ends, levels = (torch.from_numpy(own.at(times)).float() for own in (self._first, self._now))

        def residuals_and_risks(batch: Batch) -> Tensor:
            ratios = batch["outputs"].clamp(max=_STEEPEST).exp()
            spared, left = (-ratios * levels).exp(), (-ratios * (levels - self._hazards(batch))).exp()
            observed = (left * (batch["event"] == 0)).where(batch["hazard"] < ends, 1.0)
            return torch.cat([spared - observed, (1 - spared) / 2], dim=1) / math.sqrt(len(times))

        mean, noise = ask(residuals_and_risks, 2 * len(times), share)
        noise *= math.sqrt(len(times))
        residuals, risks = math.sqrt(len(times)) * mean.double().numpy().reshape(2, -1) * [[1], [2]]
        least = min(max(noise, 1e-4), 0.25)
        risks = risks.clip(least, 1 - least)
        predicted, observed = (
            -np.log1p(-own.clip(least / 2, 1 - least / 2)) for own in (risks, risks + residuals)
        )
        slopes = np.maximum(predicted * np.exp(-predicted), observed * np.exp(-observed))
        return np.log(observed / predicted), (doubt * slopes) ** 2 / ((doubt * slopes) ** 2 + noise**2)

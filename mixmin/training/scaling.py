"""Coordinates in which a linear head learns most from gradients that are clipped and noised.

Each record has one clip norm to spend. Centring keeps it from being spent on what all records share, and
whitening from being spent on the few directions in which they differ most. Whitening stops at a ridge, since
the directions below it hold too little signal to be learned through the noise.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

_MEDIAN_STEPS = 5
_MOST_FADED = 0.1
# Against the bias's input of 1.
_NORM_IN_PRETRAINING = 2.0


@dataclass(frozen=True)
class Limits:
    """Of the variance along an axis, as shares of the raw features' whole variance."""

    ridge: float
    floor: float


@dataclass(frozen=True)
class Scaling:
    """An affine map of features, after which a typical record has norm 1."""

    centre: Tensor
    norm: float
    variances: Tensor
    """Along the principal axes after the map, as shares of the whole. They set the step size."""
    shrunk: tuple[tuple[Tensor, Tensor], ...] = ()
    """In turn: [features, k] orthonormal directions, and the share that is taken off each."""
    variance_kept: float = 1.0

    def __call__(self, features: Tensor) -> Tensor:
        return _shrink((features - self.centre) / self.norm, self.shrunk)

    def directions(self, features: Tensor) -> Tensor:
        """Rows of norm 1, so that an outlying record counts as any other."""
        return functional.normalize(self(features))

    def on_features(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias that give, on raw features, what `weight` gives on mapped ones."""
        raw = _shrink(weight, self.shrunk[::-1]) / self.norm
        return raw, -raw @ self.centre

    def moved(self, shift: Tensor, scale: float) -> Scaling:
        """With its centre at what was mapped to `shift`, and `scale` times its norm."""
        undone = tuple((axes, shares / (shares - 1)) for axes, shares in self.shrunk[::-1])
        centre = self.centre + self.norm * _shrink(shift[None], undone)[0]
        return replace(self, centre=centre, norm=self.norm * scale)

    def whitened(self, variances: Tensor, axes: Tensor, limits: Limits) -> Scaling:
        """Cut the `variances` along `axes` to the ridge, and fade those that are below the floor."""
        raw = variances.clamp(min=1e-12) * self.variance_kept
        fading = (raw / (raw + limits.floor)).clamp(min=_MOST_FADED)
        factors = (limits.ridge / raw).clamp(max=1) * fading / fading.min()
        changed, after = (factors - 1).abs() > 0.02, variances.clamp(min=0) * factors
        if not (total := float(after.sum())) > 0:
            return self
        shrunk = (*self.shrunk, (axes[:, changed], 1 - factors[changed].sqrt()))
        kept = self.variance_kept * total * float(fading.min())
        return Scaling(self.centre, self.norm * math.sqrt(total), after / total, shrunk, kept)


def from_sample(features: Tensor, *, centred: bool, limits: Limits | None) -> Scaling:
    """Of public or made-up features. The centre is their geometric median, which outliers do not move."""
    features = features[features.isfinite().all(dim=1)]
    centre = features.mean(dim=0) * centred
    for _ in range(_MEDIAN_STEPS * centred):
        distances = (features - centre).norm(dim=1)
        nearness = 1 / distances.clamp(min=float(distances.median()) or 1.0)
        centre = nearness @ features / nearness.sum()
    found = _scaled(Scaling(centre, 1.0, usual_variances(len(centre))), features)
    if limits is None:
        return found
    rows = found.directions(features)
    variances, axes = principal_axes(rows.T @ rows / len(rows))
    return _scaled(found.whitened(variances, axes, limits), features)


def principal_axes(moment: Tensor) -> tuple[Tensor, Tensor]:
    """A symmetric matrix's eigenvalues, in rising order, and its eigenvectors.

    Features that never vary give many eigenvalues of 0, on which LAPACK may fail to converge. So it works in
    double precision, with the eigenvalues moved away from 0.
    """
    shift = float(moment.norm()) or 1.0
    values, axes = torch.linalg.eigh(moment.double() + shift * torch.eye(len(moment), dtype=torch.float64))
    return (values - shift).to(moment.dtype), axes.to(moment.dtype)


def usual_variances(size: int) -> Tensor:
    """The k-th variance of a network's features is about 1 / k of the first."""
    variances = 1 / torch.arange(1, size + 1)
    return variances / variances.sum()


def _scaled(scaling: Scaling, features: Tensor) -> Scaling:
    norms = scaling(features).norm(dim=1)
    return replace(scaling, norm=scaling.norm * (float(norms.median()) or float(norms.mean()) or 1.0))


def _shrink(rows: Tensor, shrunk: tuple[tuple[Tensor, Tensor], ...]) -> Tensor:
    for axes, shares in shrunk:
        rows = torch.addmm(rows, rows @ axes * shares, axes.T, alpha=-1)
    return rows


class ScaledHead(nn.Module):
    """A linear head as pretraining sees it: on features that are centred and scaled by a public sample."""

    def __init__(self, head: nn.Linear, sample: Tensor) -> None:
        super().__init__()
        scaling = from_sample(sample.to(head.weight.device), centred=head.bias is not None, limits=None)
        self._scaling = replace(scaling, norm=scaling.norm / _NORM_IN_PRETRAINING)
        self.linear = copy.deepcopy(head).requires_grad_()
        with torch.no_grad():
            if head.bias is not None:
                self.linear.bias.copy_(head(scaling.centre))
            self.linear.weight.mul_(self._scaling.norm)

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.linear(self._scaling(features))
        return logits.float()

    @torch.no_grad()
    def write_to(self, head: nn.Linear) -> None:
        weight, bias = self._scaling.on_features(self.linear.weight)
        head.weight.copy_(weight)
        if head.bias is not None:
            head.bias.copy_(self.linear.bias + bias)

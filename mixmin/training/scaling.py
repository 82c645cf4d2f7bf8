"""Coordinates in which a linear head learns most from gradients that are clipped and noised.

Each record has one clip norm to spend. Centring keeps it from being spent on what all records share, and
whitening from being spent on the few directions in which they differ most. Whitening stops at a ridge, since
the directions below it hold too little signal to be learned through the noise.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

MOST_AXES, _AXES_OF_MANY = 2048, 256
"""Finding all principal axes takes the cube of their number."""
_MEDIAN_STEPS = 5
# Against the bias's input of 1.
_NORM_IN_PRETRAINING = 2.0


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
    factors: Tensor | float = 1.0
    """Of each feature, after all else."""

    def __call__(self, features: Tensor) -> Tensor:
        return _shrink((features - self.centre) / self.norm, self.shrunk) * self.factors

    def directions(self, features: Tensor) -> Tensor:
        """Rows of norm 1, so that an outlying record counts as any other."""
        return functional.normalize(self(features))

    def on_features(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias that give, on raw features, what `weight` gives on mapped ones."""
        raw = _shrink(weight * self.factors, self.shrunk[::-1]) / self.norm
        return raw, -raw @ self.centre

    def moved(self, shift: Tensor, scale: float) -> Scaling:
        """With its centre at what was mapped to `shift`, and `scale` times its norm."""
        undone = tuple((axes, shares / (shares - 1)) for axes, shares in self.shrunk[::-1])
        centre = self.centre + self.norm * _shrink(shift[None], undone)[0]
        return replace(self, centre=centre, norm=self.norm * scale)

    def whitened(self, variances: Tensor, axes: Tensor, ridge: float) -> Scaling:
        """Cut the `variances` along `axes` to the ridge, a share of the raw features' whole variance."""
        factors = (ridge / (variances.clamp(min=1e-12) * self.variance_kept)).clamp(max=1)
        changed, after = (factors - 1).abs() > 0.02, variances.clamp(min=0) * factors
        if not (total := float(after.sum())) > 0:
            return self
        shrunk = (*self.shrunk, (axes[:, changed], 1 - factors[changed].sqrt()))
        kept = self.variance_kept * total
        return Scaling(self.centre, self.norm * math.sqrt(total), after / total, shrunk, kept)


def from_sample(features: Tensor, *, centred: bool, ridge: float | None) -> Scaling:
    """Of public or made-up features. The centre is their geometric median, which outliers do not move."""
    features = features[features.isfinite().all(dim=1)]
    centre = features.mean(dim=0) * centred
    for _ in range(_MEDIAN_STEPS * centred):
        distances = (features - centre).norm(dim=1)
        nearness = 1 / distances.clamp(min=float(distances.median()) or 1.0)
        centre = nearness @ features / nearness.sum()
    found = _scaled(Scaling(centre, 1.0, usual_variances(len(centre))), features)
    if ridge is None:
        return found
    rows = found.directions(features)
    if rows.shape[1] <= MOST_AXES:
        variances, axes = principal_axes(rows.T @ rows / len(rows))
    else:  # Only those above the ridge matter, and they are few.
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            _, values, axes = torch.svd_lowrank(rows, q=min(_AXES_OF_MANY, len(rows)))
        variances = values**2 / len(rows)
    return _scaled(found.whitened(variances, axes, ridge), features)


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
        scaling = from_sample(sample.to(head.weight.device), centred=head.bias is not None, ridge=None)
        self._scaling = replace(scaling, norm=scaling.norm / _NORM_IN_PRETRAINING)
        self.linear = nn.Linear(
            head.in_features, head.out_features, bias=head.bias is not None, device="meta"
        )
        with torch.no_grad():
            self.linear.weight = nn.Parameter(head.weight * self._scaling.norm)
            if head.bias is not None:
                self.linear.bias = nn.Parameter(head(scaling.centre))

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.linear(self._scaling(features))
        return logits.float()

    @torch.no_grad()
    def write_to(self, head: nn.Linear) -> None:
        weight, bias = self._scaling.on_features(self.linear.weight)
        head.weight.copy_(weight)
        if head.bias is not None:
            head.bias.copy_(self.linear.bias + bias)

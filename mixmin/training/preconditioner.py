"""Coordinates in which a linear head learns most from gradients that are clipped and noised.

Each record has one clip norm to spend. Centring keeps it from being spent on what all records share, and
whitening from being spent on the few directions in which they differ most. Whitening stops at a ridge, since
the directions below it hold too little signal to be learned through the noise.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from mixmin.privacy.dp_sgd import UnitExamples
from mixmin.training.steps import PrivateSteps

_MEDIAN_STEPS = 5
# Shares of the steps.
_FOR_A_NORM, _MOST_FOR_THE_CENTRE, _FOR_THE_COVARIANCE = 0.02, 0.12, 0.06
_NORM_OF_SHIFTED_FEATURES = 1.3
_LARGEST_USEFUL_NOISE = 0.1
# Norms are measured in octaves, as angles: a slow circle tells which turn a fast one is in.
_OCTAVES_PER_TURN = (64.0, 6.0)
_OCTAVES_IN_DOUBT = 1.0


@dataclass(frozen=True)
class Preconditioner:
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

    def whitened(self, variances: Tensor, axes: Tensor, ridge: float) -> Preconditioner:
        """Cut the `variances` along `axes` to the ridge, a share of the raw features' variance."""
        limit = ridge / self.variance_kept
        above, cut = variances > limit, variances.clamp(0, limit)
        if not (kept := float(cut.sum())) > 0:
            return self
        shrunk = (*self.shrunk, (axes[:, above], 1 - (limit / variances[above]).sqrt()))
        return Preconditioner(
            self.centre, self.norm * math.sqrt(kept), cut / kept, shrunk, self.variance_kept * kept
        )


def from_sample(features: Tensor, *, centred: bool, ridge: float | None) -> Preconditioner:
    """Of public or made-up features. The centre is their geometric median, which outliers do not move."""
    features = features[features.isfinite().all(dim=1)]
    centre = features.mean(dim=0) * centred
    for _ in range(_MEDIAN_STEPS * centred):
        distances = (features - centre).norm(dim=1)
        nearness = 1 / distances.clamp(min=float(distances.median()) or 1.0)
        centre = nearness @ features / nearness.sum()
    found = _scaled(Preconditioner(centre, 1.0, _usual_variances(len(centre))), features)
    if ridge is None:
        return found
    rows = found.directions(features)
    return _scaled(found.whitened(*torch.linalg.eigh(rows.T @ rows / len(rows)), ridge), features)


def corrected(
    start: Preconditioner,
    steps: PrivateSteps,
    examples: UnitExamples,
    *,
    is_a_guess: bool,
    centred: bool,
    ridge: float,
) -> Preconditioner:
    """Spend a few steps on what `start` has wrong of the private features, where that repays them."""
    if not steps.share(_FOR_A_NORM):
        return start
    size, found = len(start.centre), _with_private_norm(start, steps, examples)
    if centred and (is_a_guess or found.norm > _NORM_OF_SHIFTED_FEATURES * start.norm):
        # This share evens out what the centre's error costs and what its steps take from training.
        share = min(math.sqrt(size) * steps.noise(len(steps.numbers)), _MOST_FOR_THE_CENTRE)
        found = _with_private_centre(found, steps, examples, steps.share(share))
    # The largest eigenvalue of the noise in a covariance, by Wigner's semicircle.
    edge = math.sqrt(2 * size) * steps.noise(steps.share(_FOR_THE_COVARIANCE))
    if edge < min(_LARGEST_USEFUL_NOISE, 2 * float(found.variances.max())):
        found = _with_private_covariance(found, steps, examples, edge, ridge)
    moved = found.centre is not start.centre
    return _with_private_norm(found, steps, examples) if moved else found


def _with_private_centre(
    start: Preconditioner, steps: PrivateSteps, examples: UnitExamples, count: int
) -> Preconditioner:
    """Move the centre by the records' mean direction from it, times their typical distance."""
    size = len(start.centre)
    mean = steps.mean(examples, lambda batch: start.directions(batch["inputs"]), size, count)
    # James and Stein's estimate, about the common level that features have after a ReLU.
    level = mean.mean()
    spread = float((mean - level).square().sum())
    trust = max(0.0, 1 - max(size - 3, 0) * steps.noise(count) ** 2 / spread) if spread else 0.0
    shift = level + trust * (mean - level)
    for axes, shares in start.shrunk[::-1]:
        shift = shift + shift @ axes * (shares / (1 - shares)) @ axes.T
    return replace(start, centre=start.centre + start.norm * shift)


def _with_private_norm(start: Preconditioner, steps: PrivateSteps, examples: UnitExamples) -> Preconditioner:
    """Take the likeliest typical norm. It may be a billion times that of `start`, or a billionth."""
    speeds, count = 2 * math.pi / torch.tensor(_OCTAVES_PER_TURN), steps.share(_FOR_A_NORM)

    def on_circles(octaves: Tensor) -> Tensor:
        angles = octaves[:, None] * speeds
        return torch.cat([angles.cos(), angles.sin()], dim=1) / math.sqrt(len(speeds))

    mean = steps.mean(
        examples, lambda batch: on_circles(start(batch["inputs"]).norm(dim=1).log2()), 2 * len(speeds), count
    )
    octaves = torch.linspace(-30, 30, 1201)
    doubt = (steps.noise(count) ** 2 + 1e-4) * (octaves / _OCTAVES_IN_DOUBT).abs()
    likeliest = octaves[(on_circles(octaves) @ mean - doubt).argmax()]
    return replace(start, norm=start.norm * 2 ** float(likeliest))


def _with_private_covariance(
    start: Preconditioner, steps: PrivateSteps, examples: UnitExamples, edge: float, ridge: float
) -> Preconditioner:
    """Whiten the directions that stand out of noise whose eigenvalues reach `edge`."""
    size, count = len(start.centre), steps.share(_FOR_THE_COVARIANCE)
    moment = steps.second_moment(examples, lambda batch: start.directions(batch["inputs"]), size, count)
    seen, axes = torch.linalg.eigh((moment + moment.T) / 2)
    # Noise raises an eigenvalue λ to λ + edge² / 4λ, and hides those below edge / 2.
    hidden = seen <= edge
    variances = (seen + (seen**2 - edge**2).clamp(min=0).sqrt()) / 2 * ~hidden
    if hidden.any():
        tail = _usual_variances(size).flip(0)[hidden]
        rest = max(0.0, 1 - float(variances.sum())) * tail / tail.sum()
        variances[hidden] = rest.clamp(max=ridge / start.variance_kept)
    return start.whitened(variances, axes, ridge)


def _usual_variances(size: int) -> Tensor:
    """The k-th variance of a network's features is about 1 / k of the first."""
    variances = 1 / torch.arange(1, size + 1)
    return variances / variances.sum()


def _scaled(start: Preconditioner, features: Tensor) -> Preconditioner:
    norms = start(features).norm(dim=1)
    return replace(start, norm=start.norm * (float(norms.median()) or float(norms.mean()) or 1.0))


def _shrink(rows: Tensor, shrunk: tuple[tuple[Tensor, Tensor], ...]) -> Tensor:
    for axes, shares in shrunk:
        rows = torch.addmm(rows, rows @ axes * shares, axes.T, alpha=-1)
    return rows

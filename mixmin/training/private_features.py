"""Measuring what a preconditioner has wrong of the private features, with a few of finetuning's steps."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from mixmin.privacy.clipping import Batch
from mixmin.privacy.dp_sgd import UnitExamples
from mixmin.training.preconditioner import Limits, Preconditioner, principal_axes, usual_variances
from mixmin.training.steps import PrivateSteps

# Shares of the steps.
_FOR_A_QUERY, _MOST_FOR_THE_CENTRE, _FOR_THE_COVARIANCE = 0.02, 0.3, 0.06

_NORM_OF_SHIFTED_FEATURES = 1.2
_USUAL_OFFSET, _LEAST_OFFSET, _OFFSET_IN_DOUBT = 0.75, 0.1, 0.2
_LARGEST_USEFUL_NOISE = 0.1
# Norms are measured in octaves, as angles: a slow circle tells which turn a fast one is in.
_OCTAVES_PER_TURN = (64.0, 6.0)
_OCTAVES_IN_DOUBT, _OCTAVES_OF_DRIFT, _WEIGHT_OF_OCTAVES = 1.0, 0.15, 0.5


def corrected(
    start: Preconditioner,
    steps: PrivateSteps,
    examples: UnitExamples,
    limits: Limits,
    *,
    centred: bool,
    guess: Tensor | None = None,
) -> Preconditioner:
    """Each measurement is made only where it repays its steps. `guess` is the mean of made-up features."""
    if not steps.share(_FOR_A_QUERY):
        return start
    found = _with_norm(start, steps, examples)
    if centred and guess is not None:
        # Features that come after a ReLU share a level.
        hints = torch.stack([torch.ones_like(guess), guess.nan_to_num()], dim=1)
        found = _with_centre(found, steps, examples, _USUAL_OFFSET, torch.linalg.qr(hints)[0])
    elif centred:
        # Another domain's features may lie to one side and be no longer for it.
        offset = max(1 - (start.norm / found.norm) ** 2, _LEAST_OFFSET)
        found = _with_centre(found, steps, examples, offset, torch.empty(len(start.centre), 0))
    # The largest eigenvalue of the noise in a covariance, by Wigner's semicircle.
    edge = math.sqrt(2 * len(start.centre)) * steps.noise(steps.share(_FOR_THE_COVARIANCE))
    is_known = guess is None and abs(math.log(found.norm / start.norm)) < math.log(_NORM_OF_SHIFTED_FEATURES)
    if not is_known and edge < min(_LARGEST_USEFUL_NOISE, 2 * float(found.variances.max())):
        found = _with_covariance(found, steps, examples, edge, limits.ridge)
    return found


def _with_norm(start: Preconditioner, steps: PrivateSteps, examples: UnitExamples) -> Preconditioner:
    """Take the likeliest typical norm. It may be a billion times that of `start`, or a billionth."""
    speeds, count = 2 * math.pi / torch.tensor(_OCTAVES_PER_TURN), steps.share(_FOR_A_QUERY)

    def on_circles(octaves: Tensor) -> Tensor:
        angles = octaves[:, None] * speeds
        return torch.cat([angles.cos(), angles.sin()], dim=1) / math.sqrt(len(speeds))

    mean = steps.mean(
        examples,
        lambda batch: on_circles(start(batch["inputs"]).norm(dim=1).clamp(min=1e-20).log2()),
        2 * len(speeds),
        count,
    )
    octaves = torch.linspace(-30, 30, 1201)
    doubt = (steps.noise(count) ** 2 + 1e-4) * (octaves / _OCTAVES_IN_DOUBT).abs()
    likeliest = octaves[(on_circles(octaves) @ mean - doubt).argmax()]
    return replace(start, norm=start.norm * 2 ** float(likeliest))


def _with_centre(
    found: Preconditioner, steps: PrivateSteps, examples: UnitExamples, offset: float, hints: Tensor
) -> Preconditioner:
    """Move the centre by the records' mean direction from it, again and again: the nearer, the less noise.

    `offset` is the share of the features' squared norm that the centre's error makes up. Along the
    orthonormal `hints` the mean is believed, and elsewhere it is shrunk as far as it may be noise.
    """
    size, count = len(found.centre), steps.share(_FOR_A_QUERY)
    noise, doubt = steps.noise(count) ** 2, _OFFSET_IN_DOUBT**2
    for _ in range(steps.share(_MOST_FOR_THE_CENTRE) // count):
        measured = steps.mean(examples, partial(_direction_and_octave, found), size + 1, count)
        mean, octave = measured[:-1], float(measured[-1]) / _WEIGHT_OF_OCTAVES
        norm = found.norm * 2 ** (octave * _trust(_OCTAVES_OF_DRIFT**2, noise / _WEIGHT_OF_OCTAVES**2))
        hinted = hints @ (mean @ hints)
        expected = max(offset - float(hinted.square().sum()), 0.0)
        seen = float((mean - hinted).square().sum()) - (size - hints.shape[1]) * noise
        belief = _trust(doubt, 2 * size * noise**2 + 4 * noise * expected)
        offset = min(max(expected + belief * (seen - expected), 0.0), 1.0)
        trust = _trust(offset, size * noise)
        kept = max(1 - float(hinted.square().sum()) - trust * offset, 0.05)
        found = replace(found, norm=norm).moved(hinted + trust * (mean - hinted), math.sqrt(kept))
        offset, doubt = min(offset * (1 - trust) / kept, 1.0), doubt * (1 - belief) + 0.03**2
        # Another query would shorten the features by less than its steps add to the signal.
        if kept > 0.5 and offset * _trust(offset, size * noise) < count / steps.left:
            break
    return found


def _direction_and_octave(found: Preconditioner, batch: Batch) -> Tensor:
    mapped = found(batch["inputs"])
    octaves = mapped.norm(dim=1, keepdim=True).log2().clamp(-1, 1)
    return torch.cat([functional.normalize(mapped), _WEIGHT_OF_OCTAVES * octaves], dim=1)


def _trust(signal: float, noise: float) -> float:
    """The weight of a measurement, from two variances."""
    return signal / (signal + noise) if noise else 1.0


def _with_covariance(
    start: Preconditioner, steps: PrivateSteps, examples: UnitExamples, edge: float, ridge: float
) -> Preconditioner:
    """Whiten the directions that stand out of noise whose eigenvalues reach `edge`."""
    size, count = len(start.centre), steps.share(_FOR_THE_COVARIANCE)
    moment = steps.second_moment(examples, lambda batch: start.directions(batch["inputs"]), size, count)
    seen, axes = principal_axes((moment + moment.T) / 2)
    # Noise raises an eigenvalue λ to λ + edge² / 4λ, and hides those below edge / 2.
    hidden = seen <= edge
    variances = (seen + (seen**2 - edge**2).clamp(min=0).sqrt()) / 2 * ~hidden
    if hidden.any():
        tail = usual_variances(size).flip(0)[hidden]
        rest = max(0.0, 1 - float(variances.sum())) * tail / tail.sum()
        variances[hidden] = rest.clamp(max=ridge / start.variance_kept)
    return start.whitened(variances, axes, Limits(ridge, floor=0.0))

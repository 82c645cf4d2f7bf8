"""Measuring what a scaling has wrong of the private features, with a few of finetuning's steps."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from mixmin.privacy.clipping import Batch
from mixmin.training.scaling import MOST_AXES, Scaling, principal_axes, usual_variances
from mixmin.training.steps import PrivateSteps

# Shares of the steps.
_FOR_A_QUERY, _MOST_FOR_THE_CENTRE, _FOR_THE_COVARIANCE = 0.02, 0.3, 0.06

_NORM_OF_SHIFTED_FEATURES = 1.2
_USUAL_OFFSET, _LEAST_OFFSET, _OFFSET_IN_DOUBT = 0.75, 0.1, 0.2
_LARGEST_USEFUL_NOISE = 0.1
# Norms are measured by their binary logarithms, as angles: a slow circle tells which turn a fast one is in.
_DOUBLINGS_PER_TURN = (64.0, 6.0)
_LOG_IN_DOUBT, _LOG_DRIFT, _WEIGHT_OF_LOG = 1.0, 0.15, 0.5


def corrected(
    guessed: Scaling,
    steps: PrivateSteps,
    records: Batch,
    ridge: float,
    *,
    centred: bool,
    guess: Tensor | None = None,
) -> Scaling:
    """Each measurement is made only where it repays its steps. `guess` is the mean of made-up features."""
    if not steps.count(_FOR_A_QUERY):
        return guessed
    found = _with_norm(guessed, steps, records)
    if centred and guess is not None:
        # Features that come after a ReLU share a level.
        hints = torch.stack([torch.ones_like(guess), guess.nan_to_num()], dim=1)
        found = _with_centre(found, steps, records, _USUAL_OFFSET, torch.linalg.qr(hints)[0])
    elif centred:
        # Another domain's features may lie to one side and be no longer for it.
        offset = max(1 - (guessed.norm / found.norm) ** 2, _LEAST_OFFSET)
        found = _with_centre(found, steps, records, offset, torch.empty(len(guessed.centre), 0))
    # The largest eigenvalue of the noise in a covariance, by Wigner's semicircle.
    edge = math.sqrt(2 * len(guessed.centre)) * steps.noise(steps.count(_FOR_THE_COVARIANCE))
    is_known = guess is None and abs(math.log(found.norm / guessed.norm)) < math.log(
        _NORM_OF_SHIFTED_FEATURES
    )
    is_useful = len(guessed.centre) <= MOST_AXES and edge < min(
        _LARGEST_USEFUL_NOISE, 2 * float(found.variances.max())
    )
    if not is_known and is_useful and (part := steps.part(_FOR_THE_COVARIANCE)):
        found = _with_covariance(found, part, records, edge, ridge)
    return found


def _with_norm(guessed: Scaling, steps: PrivateSteps, records: Batch) -> Scaling:
    """Take the likeliest typical norm. It may be a billion times that of `guessed`, or a billionth."""
    speeds, part = 2 * math.pi / torch.tensor(_DOUBLINGS_PER_TURN), steps.part(_FOR_A_QUERY)

    def on_circles(logs: Tensor) -> Tensor:
        angles = logs[:, None] * speeds
        return torch.cat([angles.cos(), angles.sin()], dim=1) / math.sqrt(len(speeds))

    mean = part.mean(
        lambda batch: on_circles(guessed(batch["inputs"]).norm(dim=1).clamp(min=1e-20).log2()),
        2 * len(speeds),
        records,
    )
    logs = torch.linspace(-30, 30, 1201)
    doubt = (steps.noise(part.total) ** 2 + 1e-4) * (logs / _LOG_IN_DOUBT).abs()
    likeliest = logs[(on_circles(logs) @ mean - doubt).argmax()]
    return replace(guessed, norm=guessed.norm * 2 ** float(likeliest))


def _with_centre(
    found: Scaling, steps: PrivateSteps, records: Batch, offset: float, hints: Tensor
) -> Scaling:
    """Move the centre by the records' mean direction from it, again and again: the nearer, the less noise.

    `offset` is the share of the features' squared norm that the centre's error makes up. The mean is
    shrunk as far as it may be noise, and least along the orthonormal `hints`.
    """
    size, count = len(found.centre), steps.count(_FOR_A_QUERY)
    noise, doubt = steps.noise(count) ** 2, _OFFSET_IN_DOUBT**2
    for _ in range(steps.count(_MOST_FOR_THE_CENTRE) // count):
        measured = steps.part(_FOR_A_QUERY).mean(partial(_direction_and_log_norm, found), size + 1, records)
        mean, log_norm = measured[:-1], float(measured[-1]) / _WEIGHT_OF_LOG
        norm = found.norm * 2 ** (log_norm * _trust(_LOG_DRIFT**2, noise / _WEIGHT_OF_LOG**2))
        # A mean of directions is no longer than 1. Noise that passed for one would shrink the norm each time.
        hinted = hints @ (mean @ hints) * _trust(1.0, hints.shape[1] * noise)
        expected = max(offset - float(hinted.square().sum()), 0.0)
        seen = float((mean - hinted).square().sum()) - (size - hints.shape[1]) * noise
        belief = _trust(doubt, 2 * size * noise**2 + 4 * noise * expected)
        offset = min(max(expected + belief * (seen - expected), 0.0), 1.0)
        trust = _trust(offset, size * noise)
        kept = max(1 - float(hinted.square().sum()) - trust * offset, 0.05)
        found = replace(found, norm=norm).moved(hinted + trust * (mean - hinted), math.sqrt(kept))
        offset, doubt = min(offset * (1 - trust) / kept, 1.0), doubt * (1 - belief) + 0.03**2
        # Another query would shorten the features by less than its steps add to the signal.
        if kept > 0.5 and offset * _trust(offset, size * noise) < count / len(steps):
            break
    return found


def _direction_and_log_norm(found: Scaling, batch: Batch) -> Tensor:
    mapped = found(batch["inputs"])
    logs = mapped.norm(dim=1, keepdim=True).log2().clamp(-1, 1)
    return torch.cat([functional.normalize(mapped), _WEIGHT_OF_LOG * logs], dim=1)


def _trust(signal: float, noise: float) -> float:
    """The weight of a measurement, from two variances."""
    return signal / (signal + noise) if noise else 1.0


def _with_covariance(
    guessed: Scaling, steps: PrivateSteps, records: Batch, edge: float, ridge: float
) -> Scaling:
    """Whiten the directions that stand out of noise whose eigenvalues reach `edge`."""
    size = len(guessed.centre)
    moment = steps.mean_outer(
        lambda batch: (own := guessed.directions(batch["inputs"]), own), (size, size), records
    )
    seen, axes = principal_axes((moment + moment.T) / 2)
    # Noise raises an eigenvalue λ to λ + edge² / 4λ, and hides those below edge / 2.
    hidden = seen <= edge
    variances = (seen + (seen**2 - edge**2).clamp(min=0).sqrt()) / 2 * ~hidden
    if hidden.any():
        tail = usual_variances(size).flip(0)[hidden]
        rest = max(0.0, 1 - float(variances.sum())) * tail / tail.sum()
        variances[hidden] = rest.clamp(max=ridge / guessed.variance_kept)
    return guessed.whitened(variances, axes, ridge)

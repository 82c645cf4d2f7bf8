"""The sums over test units from which metrics may be published."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mixmin.privacy.keys import SecretKey
from mixmin.privacy.mechanism import GaussianMechanism

MAX_LOSS = 12.0
"""Nats a token. Guessing among 160,000 tokens does better."""
# Of the squared norm. The mean is what is wanted; the other two only scale it and its error bar.
_MOMENT_SCALES = np.sqrt([0.15, 0.75, 0.10])


@dataclass(frozen=True)
class Noisy:
    """A mechanism's output, and the public standard deviation of each entry's noise."""

    values: NDArray[np.float64]
    deviation: NDArray[np.float64]


def noisy_histograms(
    scores: NDArray[np.float64],
    labels: NDArray[np.int8],
    owners: NDArray[np.intp],
    edges: NDArray[np.float64],
    mechanism: GaussianMechanism,
    key: SecretKey,
) -> Noisy:
    """[classes, 2, bins]: the scores of each class's negatives and positives, between public `edges`.

    Guarantee: that of `mechanism`, one full-batch step. A unit's records are weighted so that its totals by
    class and label have norm at most 1, and spreading a total over bins can only lower the norm. The weight
    does not depend on the scores, so it favours neither the model's hits nor its misses.
    """
    num_classes, num_bins = len(edges), edges.shape[1] + 1
    # Positives are scarce, so one takes half the norm, and a record with one positive has norm 1.
    scales = np.sqrt(np.array([[1], [num_classes]]) / (2 * num_classes - 1))
    rows, columns = np.nonzero(np.isin(labels, (0, 1)) & np.isfinite(scores))
    units, truth = owners[rows], labels[rows, columns].astype(np.intp)
    bins = np.column_stack(
        [np.searchsorted(own, column, side="right") for own, column in zip(edges, scores.T, strict=True)]
    )

    totals = np.zeros((owners.max(initial=0) + 1, num_classes, 2))
    np.add.at(totals, (units, columns, truth), scales[truth, 0])
    weights = 1 / np.maximum(1, np.linalg.norm(totals, axis=(1, 2)))
    histograms = np.zeros((num_classes, 2, num_bins))
    np.add.at(histograms, (columns, truth, bins[rows, columns]), weights[units] * scales[truth, 0])
    return _released(histograms, scales, mechanism, key)


def noisy_loss_moments(
    losses: NDArray[np.float64],
    num_tokens: NDArray[np.float64],
    owners: NDArray[np.intp],
    mechanism: GaussianMechanism,
    key: SecretKey,
) -> Noisy:
    """The sums over units of 1, x and 2x² - 1, where x is a unit's mean loss, mapped onto [-1, 1].

    Guarantee: that of `mechanism`, one full-batch step. Losses are cut off at MAX_LOSS, so all three lie in
    [-1, 1], and their scales have norm 1. A unit without a finite loss adds nothing.
    """
    with np.errstate(all="ignore"):
        means = np.bincount(owners, losses) / np.bincount(owners, num_tokens)
    x = 2 * np.clip(means[np.isfinite(means)], 0, MAX_LOSS) / MAX_LOSS - 1
    moments = np.array([len(x), math.fsum(x), math.fsum(2 * x**2 - 1)])
    return _released(moments * _MOMENT_SCALES, _MOMENT_SCALES, mechanism, key)


def noisy_errors(
    errors: NDArray[np.float64],
    owners: NDArray[np.intp],
    edges: NDArray[np.float64],
    mechanism: GaussianMechanism,
    key: SecretKey,
) -> tuple[Noisy, Noisy]:
    """The moments of the units' mean squared errors, and a histogram of the errors between public `edges`.

    Guarantee: that of `mechanism`, whose μ² the two share equally. A unit has weight 1 in the histogram.
    """
    half, known = (
        replace(mechanism, noise_multiplier=math.sqrt(2) * mechanism.noise_multiplier),
        np.isfinite(errors),
    )
    errors, owners = errors[known], owners[known]
    moments = noisy_loss_moments(errors**2, np.ones(len(errors)), owners, half, key.derive("moments"))
    counts = np.bincount(np.searchsorted(edges, errors), 1 / np.bincount(owners)[owners], len(edges) + 1)
    return moments, _released(counts.astype(np.float64), np.ones(1), half, key.derive("histogram"))


def _released(
    total: NDArray[np.float64], scales: NDArray[np.float64], mechanism: GaussianMechanism, key: SecretKey
) -> Noisy:
    if (mechanism.sample_rate, mechanism.steps) != (1, 1):
        raise ValueError("test metrics are one step on the full batch")
    return Noisy(mechanism.add_noise(total, 1.0, key, 0) / scales, mechanism.noise_multiplier / scales)

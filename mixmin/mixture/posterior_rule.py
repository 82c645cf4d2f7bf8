"""The weights from one noisy sum over the positives: the posterior over which sources an output is.

A hypothesis is one source, or the union of a few. Public data says what the sum looks like under each.
The constants were chosen on other seeds and targets than those of `python -m experiments league`.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp, softmax

from mixmin.mixture.positives import COUNT_WEIGHT, Reference
from mixmin.mixture.scores import Array
from mixmin.mixture.simplex import normalise

KEPT_BY_CLIPPING = 0.6
"""About how much of a positive record is left in the sum, after the mean over its unit and clipping."""
RATE_SPREAD = 1.0
"""How far the logarithm of an output's rate may be from what its source's proxy predicts."""

_LARGEST_UNION, _UNIONS_EXTENDED = 4, 12
_COUNTS_TRIED = 12
# How far private data may be from a hypothesis: along the shift, as a share of its length, and in any
# direction, as a share of the records' variance.
_LENGTH_SPREAD, _MISFIT = 0.3, 0.005
# A proxy's probabilities vary less than labels do, so a shift is known as well as from twice the positives.
_ERROR_OF_A_POSITIVE = 0.5


class PosteriorRule:
    """Takes one step, since a second would ask the same question."""

    def __init__(self, prior: Array, noise: float, num_units: float, reference: Reference) -> None:
        """`noise` is the standard deviation of each entry of the sum."""
        self.weights = prior
        self._noise, self._num_units, self._reference = noise, num_units, reference

    def update(self, step: int, noisy_mean: Array) -> None:
        total, reference = noisy_mean * self._num_units, self._reference
        evidence = Evidence(reference, self._noise, self._num_units, *self._centre(total))
        counts, weights = total[:-1, -1] / COUNT_WEIGHT, np.zeros_like(self.weights)
        for output, offered in enumerate(self.weights > 0):
            labels, prior = reference.labels[output, offered], self.weights[output, offered]
            weights[output, offered] = evidence.weights(total[output, :-1], counts[output], labels, prior)
        self.weights = normalise(weights, self.weights > 0)

    def result(self) -> Array:
        return self.weights

    def _centre(self, total: Array) -> tuple[Array, float]:
        """The mean direction of the private records, shrunk to that of the public ones, and its variance."""
        counted = max(total[:, -1].sum() / COUNT_WEIGHT, self._num_units / 4)
        away = total[:, :-1].sum(axis=0) / counted - self._reference.mean
        variance = len(total) * (self._noise / counted) ** 2
        trust = 1 - variance * len(away) / max(away @ away, variance * len(away), 1e-300)
        return self._reference.mean + trust * away, trust * variance


class Evidence:
    """Judges hypotheses by one output's row of the sum."""

    def __init__(
        self, reference: Reference, noise: float, num_units: float, centre: Array, centre_error: float = 0.0
    ) -> None:
        self._reference, self._noise, self._num_units = reference, noise, num_units
        self._centre, self._centre_error = centre, centre_error
        self._rates = reference.rates_at(centre)

    def weights(
        self,
        row: Array,
        count: float,
        labels: NDArray[np.int64],
        prior: Array,
        largest_union: int = _LARGEST_UNION,
    ) -> Array:
        """The posterior mean of the labels' weights, with every hypothesis put on a common prevalence.

        Otherwise a common label would outweigh a rare one that is just as likely to be the output.
        """
        unions: NDArray[np.intp] = np.arange(len(labels))[:, None]
        tried: list[NDArray[np.intp]] = []
        log_posteriors: list[Array] = []
        for size in range(1, min(largest_union, len(labels)) + 1):
            if size > 1:
                unions = _with_one_more(
                    unions[np.argsort(-log_posteriors[-1])[:_UNIONS_EXTENDED]], len(labels)
                )
            log_prior = np.log(prior[unions]).sum(axis=1) + math.lgamma(size + 1)
            tried.append(unions)
            log_posteriors.append(log_prior + self._log_likelihoods(row, count, labels[unions]))
        posterior, weights = softmax(np.concatenate(log_posteriors)), np.zeros(len(labels))
        for unions, share in zip(tried, np.split(posterior, np.cumsum([*map(len, tried)])), strict=False):
            np.add.at(weights, unions, (share / self._reference.rates[labels[unions]].sum(axis=1))[:, None])
        return np.asarray(weights / weights.sum())

    def _log_likelihoods(self, row: Array, count: float, unions: NDArray[np.int64]) -> Array:
        """Of each union of labels, with the true count of positives summed out."""
        reference, count_noise = self._reference, self._noise / COUNT_WEIGHT + 1e-3
        rates = reference.rates[unions]
        shares = rates / rates.sum(axis=1, keepdims=True)
        shifts = np.einsum("hs,hsd->hd", shares, reference.shifts[unions])
        errors = _MISFIT + _ERROR_OF_A_POSITIVE * (shares**2 / reference.num_positives[unions]).sum(axis=1)

        # From here on the axes are the counts tried, the hypotheses and the directions.
        lowest = max(count - 3 * count_noise, 0.5)
        counts = np.geomspace(lowest, max(count + 3 * count_noise, lowest), _COUNTS_TRIED)[:, None, None]
        variances = self._noise**2 + counts**2 * self._centre_error
        variances = variances + reference.variances * (
            KEPT_BY_CLIPPING * counts + counts**2 * errors[:, None]
        )
        misses, slack = row - counts * (self._centre + shifts), _LENGTH_SPREAD * counts * shifts
        # The slack along the shift adds one term to a diagonal covariance (Sherman and Morrison).
        along, widening = (slack * misses / variances).sum(axis=2), 1 + (slack**2 / variances).sum(axis=2)
        deviance = (
            (misses**2 / variances + np.log(variances)).sum(axis=2) - along**2 / widening + np.log(widening)
        )
        deviance += ((count - counts[..., 0]) / count_noise) ** 2
        # The prior on the logarithm of the count is Student's, with 4 degrees of freedom.
        expected = KEPT_BY_CLIPPING * self._num_units * self._rates[unions].sum(axis=1)
        deviance += 5 * np.log1p((np.log(counts[..., 0] / expected) / RATE_SPREAD) ** 2 / 4)
        return np.asarray(logsumexp(-deviance / 2, axis=0))


def _with_one_more(unions: NDArray[np.intp], num_sources: int) -> NDArray[np.intp]:
    """The distinct unions that add a source to one of these."""
    added = np.tile(np.arange(num_sources), len(unions))
    grown = np.sort(np.column_stack([unions.repeat(num_sources, axis=0), added]), axis=1)
    return np.unique(grown[(np.diff(grown, axis=1) > 0).all(axis=1)], axis=0)

"""`split.weights: auto`: the weights' share of the budget, from a forecast that reads nothing private."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from mixmin.mixture.positives import COUNT_WEIGHT, Reference
from mixmin.mixture.posterior_rule import KEPT_BY_CLIPPING, RATE_SPREAD, Evidence
from mixmin.mixture.scores import Array, Likelihood
from mixmin.privacy.plan import Composition

SHARES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9)
"""Of μ², or of the units that train."""

_UNDECLARED_SIZES = (500, 2_000, 8_000, 32_000)
# Without noise every share of μ² would be as good as another, and few units as good as many.
_LARGEST_MU = 3.0

# Progress is 1 / (1 + (noise level × weights^growth / halfway)^steepness), for (halfway, growth, steepness).
_CURVES: dict[Likelihood, tuple[float, float, float]] = {
    "label": (0.045, 0.125, 2),
    "sequence": (0.7, 0.5, 1.2),
}
# A prior that knows the answer roughly leaves only small gradients, which take that much less noise to see.
_SIGNAL_WITH_PRIOR = 0.1
# What finetuning loses for each e-fold of noise, as a share of all that the best mixture gains.
_COST_OF_NOISE = 0.5

_REHEARSALS = 56
# A head on frozen features has about this many directions to learn, and the private data holds about this
# much more than the best public proxy has found, in squared separation.
_DIRECTIONS_OF_A_HEAD, _HEADROOM = 40, 0.3
# An output is seldom exactly one source. A union of two shows each of them this strongly.
_SHIFT_KEPT = 0.7


class Allowance(NamedTuple):
    """What a stage has to work with."""

    mu: float
    num_units: float


Forecast = Callable[[Allowance, Allowance], float]
"""How good the model will be, given the learner's allowance and finetuning's. Higher is better."""


def choose_share(
    forecast: Forecast, composition: Composition, mu: float, training_share: float, num_units: int | None
) -> float:
    """The best `split.weights`. With no `num_units`, the one that is best on average over usual sizes."""
    mu = min(mu, _LARGEST_MU)

    def allowance(share: float, size: int) -> Allowance:
        if composition == "parallel":
            return Allowance(mu, share * training_share * size)
        return Allowance(mu * math.sqrt(share), training_share * size)

    def expected(share: float) -> float:
        sizes = _UNDECLARED_SIZES if num_units is None else (num_units,)
        return sum(forecast(allowance(share, size), allowance(1 - share, size)) for size in sizes)

    best = max(SHARES, key=expected)
    return float(f"{best * training_share:.3g}") if composition == "parallel" else best


def expected_progress(noise_level: float, prior: Array, likelihood: Likelihood) -> float:
    """The share of the way, in the learner's loss, from the prior to the best mixture.

    It falls with the noise level 1 / (μ · units) along much the same curve on very different data.
    """
    halfway, growth, steepness = _CURVES[likelihood]
    offered = (prior > 0).sum(axis=1)
    if offered.max() == 1:
        return 0.0
    is_informed = np.mean(prior.max(axis=1) * offered > 1.5) >= 0.5
    halfway *= (_SIGNAL_WITH_PRIOR if is_informed else 1) / math.pow(offered.sum(), growth)
    return 1 / (1 + math.pow(noise_level / halfway, steepness))


def by_progress(prior: Array, likelihood: Likelihood) -> Forecast:
    """For the learner that descends on likelihoods."""

    def forecast(learner: Allowance, finetuning: Allowance) -> float:
        progress = expected_progress(1 / (learner.mu * learner.num_units), prior, likelihood)
        return progress + _COST_OF_NOISE * math.log(finetuning.mu * finetuning.num_units)

    return forecast


def by_simulation(prior: Array, reference: Reference) -> Forecast:
    """The expected AUROC, when public labels stand in for the outputs.

    Each simulation lets a label, drawn from the prior, play an output. The learner's own posterior gets a
    simulated sum, and its mixture of proxies is judged on the public sample. Finetuning then closes what a
    Wiener filter would of the remaining gap. Every allowance meets the same draws.
    """
    generator = np.random.default_rng(0)
    outputs = np.arange(_REHEARSALS) * len(prior) // _REHEARSALS
    quantiles = generator.permutation(np.linspace(0, 1, 2 * _REHEARSALS + 1)[1::2])
    truths = reference.labels[outputs, (prior[outputs].cumsum(axis=1) > quantiles[:, None]).argmax(axis=1)]
    draws = generator.normal(size=(_REHEARSALS, len(reference.mean) + 1))
    # Private labels may be rarer or commoner than the public ones, and the rare ones have most to gain.
    factors = np.exp(RATE_SPREAD * ndtri(generator.permutation(quantiles)))
    rates = np.minimum(reference.rates[truths] * factors, 0.5)
    # The clip norm must admit a positive's whole residual, however rare positives are.
    residuals = max(len(prior) * np.mean(rates * (1 - rates)), 1)

    def separation(scores: Array, label: int) -> float:
        """The squared distance of the label's positives from its negatives, in standard deviations."""
        own, rate = reference.own[:, label], reference.rates[label]
        covariance = np.mean(scores[own] * (reference.probabilities[own, label] - rate))
        return float((max(covariance, 0) / (rate * (1 - rate))) ** 2 / (scores[own].var() + 1e-18))

    def learned(learner: Allowance, output: int, label: int, rate: float, draw: Array) -> Array:
        count, offered = KEPT_BY_CLIPPING * learner.num_units * rate, prior[output] > 0
        noise, labels = 1 / learner.mu, reference.labels[output, offered]
        row = count * (reference.mean + _SHIFT_KEPT * reference.shifts[label])
        row += draw[1:] * np.sqrt(noise**2 + count * reference.variances)
        evidence = Evidence(reference, noise, learner.num_units, reference.mean)
        weights = evidence.weights(
            row, count + draw[0] * noise / COUNT_WEIGHT, labels, prior[output, offered], 1
        )
        return reference.probabilities[:, labels] @ weights

    best = (1 + _HEADROOM) * np.array([separation(reference.probabilities[:, one], one) for one in truths])

    def forecast(learner: Allowance, finetuning: Allowance) -> float:
        cases = zip(map(int, outputs), truths, rates, draws, strict=True)
        start = np.array([separation(learned(learner, *case), case[1]) for case in cases])
        positives = rates * finetuning.num_units
        noise = _DIRECTIONS_OF_A_HEAD**2 * residuals / (finetuning.mu * positives * (1 - rates)) ** 2
        gap, error = np.maximum(best - start, 0), noise + _DIRECTIONS_OF_A_HEAD / positives
        return float(ndtr(np.sqrt((start + gap**2 / (gap + error)) / 2)).mean())

    return forecast

"""Denoise measured weights by empirical Bayes. This is post-processing, and costs no privacy.

The log loss punishes a weight of 0 without limit, so a source that is lost in the noise should get what such
sources have on average. The weights with the least expected log loss are proportional to the posterior mean.
"""

import math

import numpy as np
from scipy.special import erfcx, log_ndtr

from mixmin.mixture.scores import Array

# A mass is taken to be exponential, with a mean of its prior weight times one of these. Their frequencies
# are fitted to the measurements, under a prior that counts as much as a source or two.
_MULTIPLES = 4.0 ** np.arange(-3, 4)
_PRIOR_FREQUENCIES = np.minimum(1, _MULTIPLES**-1.5)
_PRIOR_FREQUENCIES /= _PRIOR_FREQUENCIES.sum()
_PRIOR_COUNT = 1.5
_EM_STEPS = 10


def expected_masses(measured: Array, noise: float, prior: Array) -> Array:
    """The posterior mean of masses that were `measured` with Gaussian noise of standard deviation `noise`.

    With little noise this is the measurement; with much it is proportional to `prior`, and 0 where that is.
    """
    offered = prior > 0
    # All in units of the noise. Given its multiple, a mass is a normal around `mode`, cut off at 0.
    observed = measured[offered][:, None] / noise
    rate = noise / (prior[offered][:, None] * _MULTIPLES)
    mode = observed - rate
    mills_ratio = math.sqrt(math.pi / 2) * erfcx(-np.minimum(mode, 30) / math.sqrt(2))
    # Each formula has a second form for the tail in which the first would lose all of its digits.
    mean = np.where(mode > -1e4, mode + 1 / mills_ratio, -1 / np.minimum(mode, -1))
    log_evidence = np.log(rate) + np.where(
        mode > 0,
        rate * (rate / 2 - observed) + log_ndtr(mode),
        np.log(mills_ratio / math.sqrt(2 * math.pi)) - observed**2 / 2,
    )
    # No mass is above 1, so among few sources the large multiples cannot occur.
    log_evidence[:, prior[offered].min() * _MULTIPLES > 1] = -np.inf
    masses = np.zeros_like(measured)
    masses[offered] = noise * (_memberships(log_evidence) * mean).sum(axis=1)
    return masses


def _memberships(log_evidence: Array) -> Array:
    """[sources, multiples]: how probable each multiple is for each source, by expectation-maximisation."""
    evidence = np.exp(log_evidence - log_evidence.max(axis=1, keepdims=True))
    frequencies = _PRIOR_FREQUENCIES
    for _ in range(_EM_STEPS):
        counts = frequencies * ((1 / (evidence @ frequencies)) @ evidence)
        frequencies = counts + _PRIOR_COUNT * _PRIOR_FREQUENCIES
    memberships: Array = evidence * frequencies / (evidence @ frequencies)[:, None]
    return memberships

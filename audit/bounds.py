"""Lower bounds on ε from an attack's hits and misses. Pure statistics: nothing here trains or reads data.

Each bound needs its attack to be fixed beforehand, or chosen on other runs than those that are counted.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import brentq
from scipy.special import betaincinv, gammaln, log_expit, ndtri

from mixmin.errors import InputError
from mixmin.privacy.accounting import gaussian_epsilon

Array = NDArray[np.float64]

_LARGEST_EPSILON = 64.0
# Nearly all in, which suits rates that are means over many canaries, and so hardly vary between runs.
_STAKE = 0.9


def clopper_pearson_bound(
    false_positives: int, false_negatives: int, runs: int, *, delta: float, confidence: float = 0.95
) -> float:
    """A lower bound on ε from `runs` independent runs with a canary and as many without.

    Guarantee: for any mechanism, it exceeds the true ε with a probability of at most 1 - `confidence`.
    """
    _require_delta(delta)
    return epsilon_from_rates(*error_limits(false_positives, false_negatives, runs, confidence), delta)


def gaussian_dp_bound(
    false_positives: int, false_negatives: int, runs: int, *, delta: float, confidence: float = 0.95
) -> float:
    """The ε of the Gaussian trade-off curve through the same error limits (Nasr et al., 2023).

    It is a bound for full batches. Under subsampling it can exceed the true ε, and is only an estimate.
    """
    _require_delta(delta)
    return gaussian_epsilon_from_rates(
        *error_limits(false_positives, false_negatives, runs, confidence), delta
    )


def one_run_bound(
    canaries: int, guesses: int, correct: int, *, delta: float, confidence: float = 0.95
) -> float:
    """A lower bound on ε from one run, which included each canary by a fair coin (Steinke et al., 2023).

    Guarantee: for any mechanism, it exceeds the true ε with a probability of at most 1 - `confidence`.
    """
    _require_guesses(canaries, guesses, correct)
    _require_delta(delta)
    risk = _risk(confidence)
    if correct == 0:
        return 0.0
    hits, misses = np.arange(guesses + 1), np.arange(guesses, -1, -1)
    log_ways = gammaln(guesses + 1) - gammaln(hits + 1) - gammaln(misses + 1)

    def p_value(epsilon: float) -> float:
        binomial = np.exp(log_ways + hits * log_expit(epsilon) + misses * log_expit(-epsilon))
        just_short = np.cumsum(binomial[correct - 1 :: -1]) / hits[1 : correct + 1]
        return float(binomial[correct:].sum() + 2 * canaries * delta * just_short.max())

    refuted, possible = 0.0, _LARGEST_EPSILON
    while possible - refuted > 1e-6:
        middle = (refuted + possible) / 2
        refuted, possible = (middle, possible) if p_value(middle) < risk else (refuted, middle)
    return refuted


def one_run_refutes(
    curve: Callable[[float], ArrayLike],
    canaries: int,
    guesses: int,
    correct: int,
    *,
    confidence: float = 0.95,
) -> bool:
    """Whether one run's guesses are too good for a symmetric trade-off curve (Mahloujifar et al., 2024).

    Guarantee: for any mechanism that has this curve, true with a probability of at most 1 - `confidence`.

    Suppose that so many hits were likelier than that. Flipping one canary's coin turns a hit into a miss,
    so by the curve, runs with one hit fewer have some probability too, and so on down. The curve is refuted
    if all this adds up to more than there is.
    """
    _require_guesses(canaries, guesses, correct)
    # The chance that a given canary is a hit, or a miss, in a run with at least `count` hits.
    hit, miss = (_risk(confidence) * share / canaries for share in (correct, guesses - correct))
    for count in range(correct - 1, -1, -1):
        forced = float(np.asarray(curve(1 - hit)))
        if forced <= miss:
            return False
        hit, miss = hit + (forced - miss) * count / (guesses - count), forced
        if hit + miss > guesses / canaries:
            return True
    return False


def error_limits(
    false_positives: int, false_negatives: int, runs: int, confidence: float
) -> tuple[float, float]:
    """Upper limits on both error rates, which hold together with probability `confidence`."""
    _require_count("runs", runs, 1, math.inf)
    _require_count("false_positives", false_positives, 0, runs)
    _require_count("false_negatives", false_negatives, 0, runs)
    first, second = rate_limit([false_positives, false_negatives], runs, _risk(confidence) / 2)
    return float(first), float(second)


def rate_limit(errors: ArrayLike, runs: int, risk: float) -> Array:
    """Clopper and Pearson's upper limit, which the true rate exceeds with a probability of at most `risk`."""
    counts = np.asarray(errors)
    return np.where(counts < runs, betaincinv(counts + 1, np.maximum(runs - counts, 1), 1 - risk), 1.0)


def mean_rate_limit(rates: Array, confidence: float) -> float:
    """An upper limit on the mean of independent runs' error rates, however the errors in a run are related.

    Bet at each run that its rate is below a candidate mean. If that is the true mean the bets are fair, and
    by Markov's inequality they seldom multiply the stake by 1 / risk (Waudby-Smith and Ramdas, 2024).
    """
    wanted = -math.log(_risk(confidence))

    def excess(mean: float) -> float:
        return float(np.log1p(_STAKE * (mean - rates) / (1 - mean)).sum()) - wanted

    highest = 1 - 1e-12
    return float(brentq(excess, 0, highest)) if excess(highest) > 0 else 1.0


def epsilon_from_rates(false_positive: float, false_negative: float, delta: float) -> float:
    """The least ε that allows an attack with these error rates."""
    lower, higher = sorted((false_positive, false_negative))
    return math.log(max((1 - delta - higher) / lower, 1))


def gaussian_epsilon_from_rates(false_positive: float, false_negative: float, delta: float) -> float:
    mu = max(0.0, float(gaussian_mu(false_positive, false_negative)))
    return gaussian_epsilon(mu, delta) if delta else math.inf if mu else 0.0


def gaussian_mu(false_positive: ArrayLike, false_negative: ArrayLike) -> Array:
    """The μ of the Gaussian trade-off curve through these error rates; negative for a useless attack."""
    return np.asarray(-ndtri(false_positive) - ndtri(false_negative))


def _risk(confidence: float) -> float:
    if not 0 < confidence < 1:
        raise InputError(f"confidence must be between 0 and 1, not {confidence}")
    return 1 - confidence


def _require_delta(delta: float) -> None:
    if not 0 <= delta < 1:
        raise InputError(f"delta must be at least 0 and below 1, not {delta}")


def _require_guesses(canaries: int, guesses: int, correct: int) -> None:
    _require_count("canaries", canaries, 1, math.inf)
    _require_count("guesses", guesses, 0, canaries)
    _require_count("correct", correct, 0, guesses)


def _require_count(name: str, count: object, least: int, most: float) -> None:
    if not (isinstance(count, Integral) and least <= int(count) <= most):
        allowed = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be a whole number {allowed}, not {count!r}")

"""From the accuracy that a membership attack may reach to the ε of a run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from decimal import ROUND_FLOOR, Context

from scipy.special import ndtri

from mixmin.privacy.accounting import gaussian_epsilon, just_below_zero
from mixmin.privacy.plan import Query
from mixmin.privacy.trade_off import trade_off

MAX_EPSILON = 50.0
# Of the attack's advantage over guessing. It is wider than the steps of an ε with three digits.
_UNSPENT = 0.012


def full_batch_epsilon(accuracy: float, delta: float) -> float:
    """The ε at which the best attack on Gaussian mechanisms without subsampling has at most `accuracy`."""
    epsilon = gaussian_epsilon(2 * float(ndtri(accuracy)), delta)
    if epsilon == 0:
        raise ValueError(f"δ = {delta:g} alone allows more than {accuracy}; lower privacy.delta")
    if epsilon > MAX_EPSILON:
        raise ValueError(
            f"{accuracy} would allow an ε above {MAX_EPSILON:g}, which protects nobody; lower it"
        )
    return _round_down(epsilon)


def epsilon_for_accuracy(
    accuracy: float, delta: float, queries_at: Callable[[float], Sequence[Query]]
) -> float:
    """Nearly the largest ε at which the best attack on `queries_at(ε)` has at most `accuracy`.

    At one (ε, δ), subsampling leaves the attack weaker than full batches do, so it may have a larger ε.
    """

    def epsilon_at(point: float) -> float:
        return _round_down(math.exp(-point) * (1 + 1e-12))

    def excess(point: float) -> float:
        epsilon = min(epsilon_at(point), MAX_EPSILON)
        found = trade_off(queries_at(epsilon)).accuracy
        if epsilon == MAX_EPSILON and found <= accuracy:
            raise ValueError(
                f"with these settings {accuracy} would allow an ε above {MAX_EPSILON:g}, which leaves some "
                "units unprotected; lower it, or raise finetune.sample_rate or finetune.steps"
            )
        return math.log((found - 0.5) / (accuracy - 0.5))

    return epsilon_at(just_below_zero(excess, -math.log(full_batch_epsilon(accuracy, delta)), _UNSPENT))


def _round_down(epsilon: float) -> float:
    """To three significant digits, which people can quote and machines agree on."""
    return float(Context(3, ROUND_FLOOR).create_decimal(epsilon))

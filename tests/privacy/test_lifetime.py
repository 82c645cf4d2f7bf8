import math

import numpy as np
import pytest
from scipy.special import logsumexp

from mixmin.privacy.accounting import RDP_ORDERS, renyi_divergence
from mixmin.privacy.lifetime import total_epsilon
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.plan import Query
from mixmin.privacy.split import Interval
from tests.second_accountant import tight_epsilon


def runs_of(mechanisms):
    return [(str(run), Query("finetune", "all", Interval(0, 1), one)) for run, one in enumerate(mechanisms)]


@pytest.mark.parametrize(
    ("rate", "noises", "delta"),
    [(0.6, (100, 20, 20), 1e-8), (0.2, (300, 2), 1e-5), (0.9, (60, 9, 500), 1e-6)],
)
def test_at_every_order_the_total_rises_and_covers_dp_accounting(rate, noises, delta):
    mechanisms = [GaussianMechanism(noise, rate, 50) for noise in noises]
    charges, counts = runs_of(mechanisms), range(1, len(noises) + 1)
    # That is an upper bound too, which its grid raises by up to a hundredth.
    tight = [0.99 * tight_epsilon(map(vars, mechanisms[:count]), delta, about=0.1) for count in counts]
    for order in RDP_ORDERS:
        totals = [total_epsilon(charges[:count], order, delta) for count in counts]
        assert np.all(np.diff(totals) > 0), order
        assert all(least <= total < math.inf for least, total in zip(tight, totals, strict=True)), order


@pytest.mark.parametrize("order", [1.003125, 2.5, 32.75, 64.5, 128.875, 512.5, 1024])
@pytest.mark.parametrize(("noise", "rate"), [(100, 0.6), (30, 0.25), (3, 0.9), (2, 0.01)])
def test_the_renyi_divergence_is_that_of_numerical_integration(order, noise, rate):
    outputs = np.arange(-12, order / noise + 12, 0.02)
    log_ratio = np.logaddexp(math.log1p(-rate), math.log(rate) + outputs / noise - 0.5 / noise**2)
    exact = (logsumexp(order * log_ratio - outputs**2 / 2) - logsumexp(-(outputs**2) / 2)) / (order - 1)
    (found,) = renyi_divergence([GaussianMechanism(noise, rate, 1)], (order,))
    assert exact - 1e-10 <= found <= exact * 1.001


@pytest.mark.parametrize(("order", "delta"), [(math.nan, 1e-5), (0.5, 1e-5), (8, math.nan), (8, 2)])
def test_a_stored_number_out_of_range_is_refused(order, delta):
    with pytest.raises(ValueError, match="must be"):
        total_epsilon(runs_of([GaussianMechanism(5, 1, 1)] * 2), order, delta)

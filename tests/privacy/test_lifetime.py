import math

import numpy as np
import pytest
from scipy.special import logsumexp

from mixmin.privacy.accounting import calibrate, full_batch, renyi_divergence
from mixmin.privacy.lifetime import Spending, total_spent
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.plan import Query
from mixmin.privacy.split import Interval
from mixmin.privacy.statement import round_up
from tests.second_accountant import tight_epsilon


def runs_of(mechanisms):
    return [
        Spending(str(run), [Query("finetune", "all", Interval(0, 1), one)])
        for run, one in enumerate(mechanisms)
    ]


@pytest.mark.parametrize(
    ("rate", "noises", "delta"),
    [
        (0.6, (100, 20, 20), 1e-8),
        (0.2, (300, 2), 1e-5),
        (0.9, (60, 9, 500), 1e-6),
        (0.25, (7, 7, 7, 7), 1e-5),
    ],
)
def test_the_total_of_sampled_runs_rises_and_covers_dp_accounting_closely(rate, noises, delta):
    mechanisms = [GaussianMechanism(noise, rate, 50) for noise in noises]
    charges, counts = runs_of(mechanisms), range(1, len(noises) + 1)
    # That is an upper bound too, which its grid raises by up to a hundredth.
    tight = [0.99 * tight_epsilon(map(vars, mechanisms[:count]), delta, about=0.1) for count in counts]
    totals = [total_spent(charges[:count], delta).epsilon for count in counts]
    assert np.all(np.diff(totals) > 0)
    assert all(least <= total < 1.3 * least for least, total in zip(tight, totals, strict=True))


@pytest.mark.parametrize(("runs", "expected"), [(1, 1), (2, 1.47), (12, 4.02)])
def test_full_batches_add_up_exactly(runs, expected):
    mechanisms = [calibrate(1, 1e-5, 1, 50)] * runs
    found = total_spent(runs_of(mechanisms), 1e-5)
    assert (round_up(found.epsilon), found.is_exact) == (pytest.approx(expected, abs=0.0011), True)
    assert found.epsilon == pytest.approx(
        tight_epsilon(map(vars, mechanisms), 1e-5, about=expected), rel=0.005
    )


@pytest.mark.parametrize("seed", range(30))
def test_the_total_covers_every_person_of_a_random_history(seed):
    rng, charges, read, known, paid = np.random.default_rng(seed), [], [], set(), np.zeros(12)
    for number in range(1, 8):
        mu, cohort = rng.random() + 0.1, rng.choice(["", "", "a", "b", "c"])
        people = set(np.flatnonzero(rng.random(12) < 0.5))
        is_known = cohort or rng.random() < 0.7
        if cohort:
            people -= known - {one for own, first in read for one in first if own == cohort}
        if is_known:
            read.append((cohort, people - known))
            known |= people
        paid[list(people)] += mu**2
        query = Query("finetune", "all", Interval(0, 1), full_batch(mu, 1))
        charges.append(Spending(str(number), [query], (), cohort, number, number if is_known else math.inf))
        assert total_spent(charges, 1e-5).mu ** 2 >= paid.max() - 1e-9


@pytest.mark.parametrize("order", [1.003125, 2.5, 32.75, 64.5, 128.875, 512.5, 1024])
@pytest.mark.parametrize(("noise", "rate"), [(100, 0.6), (30, 0.25), (3, 0.9), (2, 0.01)])
def test_the_renyi_divergence_is_that_of_numerical_integration(order, noise, rate):
    outputs = np.arange(-12, order / noise + 12, 0.02)
    log_ratio = np.logaddexp(math.log1p(-rate), math.log(rate) + outputs / noise - 0.5 / noise**2)
    exact = (logsumexp(order * log_ratio - outputs**2 / 2) - logsumexp(-(outputs**2) / 2)) / (order - 1)
    (found,) = renyi_divergence([GaussianMechanism(noise, rate, 1)], (order,))
    assert exact - 1e-10 <= found <= exact * 1.001

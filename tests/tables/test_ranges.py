"""The histogram that buys a column's range."""

import numpy as np
import pytest

from audit.bounds import gaussian_dp_bound
from mixmin.privacy.accounting import epsilon_spent, full_batch
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.plan import RANGES, plan_run, run_epsilon
from mixmin.privacy.ranges import distributions, noisy_histogram

KEY = SecretKey.insecure(0)
EXTREMES = np.array([0, -0.0, 1e-45, -1e-30, 1, 2, -2, 3e38, -3e38, np.inf, np.nan], dtype=np.float32)


@pytest.mark.usefixtures("same_noise_whatever_the_sum")
def test_a_unit_moves_the_histogram_by_no_more_than_the_noise_hides():
    """In units of each bin's noise, which is measured, a unit's shift is at most 1 / noise_multiplier."""
    rng, mechanism = np.random.default_rng(0), GaussianMechanism(5.0, 1.0, 1)
    values, owners = rng.normal(size=(50, 3)).astype(np.float32), np.arange(50) // 2
    without = noisy_histogram(values, owners, mechanism, KEY)
    noise = noisy_histogram(values[:0], owners[:0], mechanism, KEY)
    deviations = np.repeat([noise[:, :, 0].std(), noise[:, :, 1:].std()], [1, noise.shape[2] - 1])
    shifts = []
    for size in (1, 1, 1, 2, 500):
        for own in (rng.choice(EXTREMES, (size, 3)), np.full((size, 3), 7, dtype=np.float32)):
            added = noisy_histogram(np.vstack([own, values]), np.r_[[25] * size, owners], mechanism, KEY)
            shifts.append(5.0 * np.linalg.norm((added - without) / deviations))
    assert max(shifts) == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("is_per_unit", [True, False])
def test_an_audit_passes_the_histogram_and_catches_one_that_protects_records(is_per_unit):
    """The attack looks along the canary's own shift, which is the most powerful test."""
    mechanism, runs = GaussianMechanism(2.0, 1.0, 1), 400
    values = np.full((3, 1), 7.0)
    owners = np.zeros(3, int) if is_per_unit else np.arange(3)

    def histogram(count, seed):
        return noisy_histogram(values[:count], owners[:count], mechanism, SecretKey.insecure(seed))

    shift = histogram(3, 0) - histogram(0, 0)
    along = shift / np.repeat([1 / 0.7, 1 / 0.3], [1, shift.shape[2] - 1])
    guesses = [
        sum(((histogram(count, count * runs + seed) - shift / 2) * along).sum() > 0 for seed in range(runs))
        for count in (0, 3)
    ]
    bound = gaussian_dp_bound(int(guesses[0]), int(runs - guesses[1]), runs, delta=1e-5)
    assert bound > 0
    assert (bound <= epsilon_spent([mechanism], 1e-5)) == is_per_unit


def test_the_values_that_stand_out_have_the_columns_quantiles():
    rng, mechanism = np.random.default_rng(0), full_batch(0.085, 1)
    values = np.column_stack(
        [
            rng.normal(37, 0.7, 8000),
            rng.lognormal(0, 1, 8000),
            rng.normal(-50, 100, 8000),
            rng.normal(1e9, 1e8, 8000),
        ]
    )
    histogram = noisy_histogram(values, np.arange(8000), mechanism, KEY)
    for column, (points, weights) in zip(values.T, distributions(histogram, mechanism), strict=True):
        found = np.quantile(points, [0.25, 0.5, 0.75], weights=weights, method="inverted_cdf")
        assert (column[:, None] < found).mean(axis=0) == pytest.approx([0.25, 0.5, 0.75], abs=0.3)
        assert np.ptp(points) < 8 * np.abs(column).max()


@pytest.mark.parametrize("composition", ["parallel", "sequential"])
def test_the_histogram_is_inside_the_runs_epsilon(composition):
    shares = {"weights_share": 0.2, "validation_share": 0, "test_share": 0.2}
    settings = {"epsilon": 1, "delta": 1e-5, "needs_count": True, "sample_rate": 1, "steps": 20}
    plan = plan_run(composition=composition, needs_ranges=True, refit=(0.95, 5), **shares, **settings)
    assert run_epsilon(plan.queries, 1e-5) == pytest.approx(1, abs=0.01)
    assert (
        run_epsilon([one for one in plan.queries if one.name != RANGES and "weights" not in one.name], 1e-5)
        < 0.97
    )

"""The mechanism that finds what a table's columns hold."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm

from mixmin.privacy.accounting import epsilon_spent, full_batch
from mixmin.privacy.columns import Cells, common_categories, find_columns, threshold
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.lifetime import Spending, total_spent
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.plan import RANGES, plan_run, run_epsilon

KEY = SecretKey.insecure(0)
EXTREMES = np.array([0, -0.0, 1e-45, -1e-30, 1, 2, -2, 1e30, -1e30, np.inf, np.nan], dtype=np.float32)


def cells(numbers, kind=None):
    return Cells(numbers, [None if np.isnan(one) else str(one) for one in numbers], kind)


@pytest.mark.parametrize("size", [1, 3, 500])
def test_a_unit_moves_all_histograms_by_no_more_than_the_noise_hides(monkeypatch, size):
    """The neighbour is given the same noisy answers, so that it is asked the same questions."""
    rng, mechanism = np.random.default_rng(size), GaussianMechanism(5.0, 1, 1, 1e-9)
    values = np.column_stack([rng.normal(size=900), np.full(900, np.inf), rng.integers(3, size=900)])
    added = np.column_stack([rng.choice(EXTREMES, size), np.full(size, np.inf), rng.integers(3, size=size)])
    add_noise, asked, squares = GaussianMechanism.add_noise, [], []

    def first(self, total, *rest):
        asked.append((total, add_noise(self, total, *rest)))
        return asked[-1][1]

    def second(self, total, *rest):
        before, answer = asked[len(squares)]
        squares.append(np.square((total - before) / self.noise_multiplier).sum())
        return answer

    for answer, rows in ((first, values), (second, np.vstack([values, added]))):
        monkeypatch.setattr(GaussianMechanism, "add_noise", answer)
        columns = [cells(own, kind) for own, kind in zip(rows.T, (None, None, "category"), strict=True)]
        list(find_columns(columns, np.minimum(np.arange(len(rows)), 900), 900, mechanism, KEY))
    assert len(squares) == len(asked) == 7
    assert 0.6 < 5 * np.sqrt(sum(squares)) <= 1 + 1e-9


def test_a_value_of_one_unit_passes_with_the_stated_chance_however_many_values_it_has():
    mechanism = GaussianMechanism(8.0, 1, 1, 0.02)
    assert 0.01 < norm.sf(threshold(mechanism), 1, 8) <= 0.02
    texts, owners = [f"note {row}" for row in range(50)], np.zeros(50, dtype=np.intp)
    named = [len(common_categories(texts, owners, mechanism, KEY.derive(run))) for run in range(1000)]
    assert max(named) == 1
    assert sum(named) < 30


def test_without_noise_a_rare_value_is_still_not_named():
    texts = ["common"] * 10 + ["rare"] * 9
    assert common_categories(texts, np.arange(19), GaussianMechanism(0, 1, 1), KEY) == {"common": 10}


@pytest.mark.parametrize(
    ("centre", "spread"), [(37, 0.7), (0.02, 0.01), (-50, 100), (1e9, 1e8), (45_500, 200)]
)
def test_the_quantiles_are_found_wherever_they_lie(centre, spread):
    column = np.random.default_rng(0).normal(centre, spread, 20_000)
    (found,) = find_columns([cells(column)], np.arange(20_000), 20_000, full_batch(0.04, 1), KEY)
    quartiles = np.quantile(found.values, [0.25, 0.5, 0.75], weights=found.shares, method="inverted_cdf")
    assert (column[:, None] < quartiles).mean(axis=0) == pytest.approx([0.25, 0.5, 0.75], abs=0.1)


def test_the_chance_of_failure_is_paid_from_delta():
    plain = full_batch(0.3, 1)
    assert epsilon_spent([replace(plain, failure=4e-6)], 1e-5) == pytest.approx(epsilon_spent([plain], 6e-6))
    shares = {"weights_share": 0, "validation_share": 0, "test_share": 0, "sample_rate": 1, "steps": 2}
    plan = plan_run(
        epsilon=1, delta=1e-2, composition="sequential", needs_count=False, needs_ranges=True, **shares
    )
    runs = [Spending(str(run), plan.queries) for run in range(2)]
    assert total_spent(runs, 1e-4).epsilon < np.inf == total_spent(runs, 1e-5).epsilon


@pytest.mark.parametrize("composition", ["parallel", "sequential"])
def test_the_histogram_is_inside_the_runs_epsilon(composition):
    shares = {"weights_share": 0.2, "validation_share": 0, "test_share": 0.2}
    settings = {"epsilon": 1, "delta": 1e-5, "needs_count": True, "sample_rate": 1, "steps": 20}
    plan = plan_run(
        composition=composition, needs_ranges=True, num_columns=16, refit=(0.95, 5), **shares, **settings
    )
    assert run_epsilon(plan.queries, 1e-5) == pytest.approx(1, abs=0.01)
    assert (
        run_epsilon([one for one in plan.queries if one.name != RANGES and "weights" not in one.name], 1e-5)
        < 0.97
    )

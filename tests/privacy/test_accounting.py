import math

import numpy as np
import pytest

from mixmin.privacy.accounting import (
    budget_mu,
    calibrate,
    epsilon_spent,
    full_batch,
    gaussian_epsilon,
    renyi_divergence,
    renyi_epsilon,
)
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.plan import plan_run, run_epsilon
from tests.second_accountant import tight_epsilon


@pytest.mark.parametrize(
    ("noise", "steps", "published", "tight"),
    [(2.910, 3772, 1.0, 0.92), (1.426, 5428, 3.0, 2.77), (1.067, 8188, 6.0, 5.54), (0.908, 9660, 9.0, 8.35)],
)
def test_a_published_accounting_table_is_reproduced(noise, steps, published, tight):
    mechanism = GaussianMechanism(noise, 1 / 92, steps)
    assert round(renyi_epsilon(renyi_divergence([mechanism]), 6e-6).min(), 1) == published
    # The table's tight values are upper bounds on a coarse grid, so ours is held against a fine one too.
    spent = epsilon_spent([mechanism], 6e-6)
    assert spent == pytest.approx(tight, abs=0.01)
    assert spent >= tight_epsilon([vars(mechanism)], 6e-6, about=tight / 50)


def test_gaussian_dp_has_its_published_value():
    assert gaussian_epsilon(1, 1e-5) == pytest.approx(4.3772, abs=1e-4)


@pytest.mark.parametrize(
    ("epsilon", "rate", "steps"), [(0.1, 0.25, 50), (1, 1, 30), (1, 0.01, 1000), (8, 0.05, 100)]
)
def test_calibration_spends_nearly_all_and_never_more(epsilon, rate, steps):
    mechanism = calibrate(epsilon, 1e-5, rate, steps)
    assert 0.97 * epsilon <= tight_epsilon([vars(mechanism)], 1e-5, epsilon) <= epsilon


@pytest.mark.parametrize(("epsilon", "rate", "steps"), [(8, 0.001, 100), (20, 0.1, 3)])
def test_calibration_is_tight_with_little_noise(epsilon, rate, steps):
    mechanism = calibrate(epsilon, 1e-5, rate, steps)
    assert mechanism.noise_multiplier < 0.39
    assert 0.99 * epsilon <= tight_epsilon([vars(mechanism)], 1e-5, epsilon) <= epsilon


@pytest.mark.parametrize(("rate", "wrong"), [(0.11, -1.0), (0.12, 0.0), (0.13, math.nan)])
def test_numbers_out_of_range_from_opacus_do_not_lower_epsilon(monkeypatch, rate, wrong):
    monkeypatch.setattr("opacus.accountants.analysis.rdp.compute_rdp", lambda **_: wrong)
    mechanism = GaussianMechanism(1.2345, rate, 20)
    truth = tight_epsilon([vars(mechanism)], 1e-5)
    assert epsilon_spent([mechanism], 1e-5) == pytest.approx(truth, rel=1e-3)
    assert truth < renyi_epsilon(renyi_divergence([mechanism]), 1e-5).min() < math.inf


def test_little_noise_and_none_have_answers():
    assert 50 < epsilon_spent([GaussianMechanism(0.15, 0.1, 20)], 1e-5) < math.inf
    assert epsilon_spent([calibrate(math.inf, 1e-5, 0.1, 20)], 1e-5) == math.inf


@pytest.mark.parametrize("composition", ["parallel", "sequential"])
@pytest.mark.parametrize(("needs_count", "refit"), [(False, None), (True, (0.3, 10))])
def test_a_plan_costs_each_unit_the_budget(composition, needs_count, refit):
    shares = {"weights_share": 0.3, "validation_share": 0.1, "test_share": 0.2}
    plan = plan_run(
        epsilon=1,
        delta=1e-5,
        composition=composition,
        needs_count=needs_count,
        sample_rate=0.2,
        steps=20,
        refit=refit,
        **shares,
    )
    for position in (0.1, 0.5):
        seen = [vars(query.mechanism) for query in plan.queries if position in query.interval]
        assert 0.97 <= tight_epsilon(seen, 1e-5, 1) <= 1
    assert not any(
        position in query.interval for query in plan.queries for position in np.linspace(0.71, 0.99)
    )
    assert run_epsilon(plan.queries, 1e-5) <= 1


def test_a_sequential_share_is_one_of_mu_squared():
    plan = plan_run(
        epsilon=1,
        delta=1e-5,
        composition="sequential",
        weights_share=0.3,
        validation_share=0,
        test_share=0.2,
        needs_count=False,
        sample_rate=1,
        steps=9,
    )
    mu = budget_mu(1, 1e-5)
    assert plan.query("learn_weights").mechanism == full_batch(mu * math.sqrt(0.3), 1)
    assert plan.query("finetune").mechanism.noise_multiplier == pytest.approx(3 / (mu * math.sqrt(0.7)))

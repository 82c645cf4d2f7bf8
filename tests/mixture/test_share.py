import numpy as np
import pytest

from mixmin import learn_mixture
from mixmin.mixture.share import SHARES, by_progress, by_simulation, choose_share, expected_progress
from mixmin.privacy.accounting import budget_mu
from tests.mixture import problems
from tests.mixture.test_positives import reference

MU = budget_mu(1, 1e-5)


@pytest.mark.parametrize(
    ("likelihood", "make", "num_units"),
    [
        ("label", problems.labels, 20),
        ("label", problems.labels, 1000),
        ("sequence", problems.texts, 4),
        ("sequence", problems.texts, 300),
    ],
)
def test_the_forecast_is_near_what_the_learner_does(likelihood, make, num_units):
    population = make(problems.sparse_truth(16), 1500)
    leftover, terms = problems.leftover(population), {"epsilon": 1, "delta": 1e-5, "likelihood": likelihood}
    learned = [
        learn_mixture(population[seed:][:num_units], num_units=num_units, insecure_seed=seed, **terms).weights
        for seed in range(10)
    ]
    forecast = expected_progress(1 / (MU * num_units), np.full((1, 16), 1 / 16), likelihood)
    assert forecast == pytest.approx(1 - np.mean([leftover(weights) for weights in learned]), abs=0.2)


def test_more_units_need_a_smaller_share_and_one_source_the_least():
    forecast = by_progress(np.full((1, 8), 1 / 8), "label")
    some, many = (choose_share(forecast, "sequential", MU, 0.8, size) for size in (500, 200_000))
    assert some > many == SHARES[0]
    assert choose_share(by_progress(np.ones((1, 1)), "label"), "sequential", MU, 0.8, 500) == SHARES[0]


@pytest.mark.parametrize("training", [0.8, 0.004])
def test_a_share_of_the_units_leaves_some_for_finetuning(training):
    assert (
        0.8 * training
        < choose_share(lambda ours, _: ours.num_units, "parallel", MU, training, None)
        < training
    )


def test_the_rehearsal_spends_on_the_weights_only_what_they_can_win():
    def share(prior, size):
        return choose_share(by_simulation(prior, reference(6)), "sequential", MU, 1.0, size)

    uniform = np.full((6, 6), 1 / 6)
    assert share(uniform, 500) >= 0.5
    assert share(uniform, 100_000) <= 0.2
    assert share(np.eye(6), 500) == SHARES[0]

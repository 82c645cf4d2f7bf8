import math
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution
from scipy.stats import binom, binomtest, norm

import audit
from audit.attack import Attack
from audit.bounds import error_limits, mean_rate_limit, one_run_refutes
from audit.claim import Claim
from audit.evidence import IndependentRuns, OneRun, RunsOfManyCanaries
from mixmin import InputError
from mixmin.privacy.accounting import budget_mu, full_batch
from mixmin.privacy.mechanism import GaussianMechanism

DELTA = 1e-5


@pytest.mark.parametrize(
    ("errors", "runs", "published"), [(0, 100, 3.2813), (0, 1000, 5.6006), (300, 1000, 0.7106)]
)
def test_clopper_pearson_gives_the_published_values(errors, runs, published):
    assert audit.clopper_pearson_bound(errors, errors, runs, delta=DELTA) == pytest.approx(
        published, abs=1e-4
    )


@pytest.mark.parametrize(
    ("canaries", "delta", "published"), [(100, 0, 0.7022), (100, 1e-4, 0.6995), (1000, 1e-4, 0.6730)]
)
def test_the_one_run_bound_gives_the_published_values(canaries, delta, published):
    assert audit.one_run_bound(canaries, 100, 75, delta=delta) == pytest.approx(published, abs=1e-4)


def test_the_gaussian_bound_tends_to_the_published_epsilon_of_mu_1():
    errors = round(10**12 * norm.cdf(-0.5))
    assert audit.gaussian_dp_bound(errors, errors, 10**12, delta=DELTA) == pytest.approx(4.3772, abs=1e-4)


def test_error_limits_are_those_of_scipys_exact_interval():
    expected = [binomtest(count, 50).proportion_ci(0.9).high for count in (3, 50)]
    assert error_limits(3, 50, 50, 0.9) == pytest.approx(expected)


def test_either_kind_of_error_can_give_the_bound():
    one_way = audit.clopper_pearson_bound(2, 600, 1000, delta=DELTA)
    assert one_way == audit.clopper_pearson_bound(600, 2, 1000, delta=DELTA) > 3


def test_a_useless_attack_shows_nothing():
    for errors in ((0, 10), (10, 0), (10, 10), (5, 5)):
        assert audit.clopper_pearson_bound(*errors, 10, delta=DELTA) == 0
        assert audit.gaussian_dp_bound(*errors, 10, delta=DELTA) == 0
    for guesses, correct in ((0, 0), (10, 0), (10, 5)):
        assert audit.one_run_bound(10, guesses, correct, delta=DELTA) == 0


@pytest.mark.parametrize(
    ("bound", "counts", "settings", "named"),
    [
        (audit.clopper_pearson_bound, (11, 0, 10), {}, "false_positives"),
        (audit.clopper_pearson_bound, (0, -1, 10), {}, "false_negatives"),
        (audit.clopper_pearson_bound, (0.3, 0, 10), {}, "false_positives"),
        (audit.clopper_pearson_bound, (0, 0, 0), {}, "runs"),
        (audit.clopper_pearson_bound, (0, 0, 10), {"confidence": 95}, "confidence"),
        (audit.gaussian_dp_bound, (0, 0, 10), {"delta": math.nan}, "delta"),
        (audit.one_run_bound, (10, 11, 0), {}, "guesses"),
        (audit.one_run_bound, (10, 5, 6), {}, "correct"),
        (audit.one_run_bound, (10, 5, 0), {"confidence": 1}, "confidence"),
    ],
)
def test_impossible_arguments_are_named(bound, counts, settings, named):
    with pytest.raises(InputError, match=named):
        bound(*counts, **{"delta": DELTA} | settings)


def test_the_bounds_and_the_help_need_no_torch():
    code = (
        "import sys, contextlib, audit, audit.cli\n"
        "with contextlib.suppress(SystemExit): audit.cli.main(['weights', '--help'])\n"
        "assert 'scipy' not in sys.modules\n"
        "audit.one_run_bound(10, 10, 10, delta=0)\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--each-step" in done.stdout


class PureNoise:
    epsilon = 0.0

    def curve(self, rate):
        return 1 - np.asarray(rate)

    def scores(self, rng, included):
        return rng.normal(size=included.shape)


class RandomisedResponse:
    epsilon = 1.0

    def curve(self, rate):
        return np.maximum(1 - math.e * np.asarray(rate), (1 - np.asarray(rate)) / math.e)

    def scores(self, rng, included):
        truthful = rng.random(included.shape) < math.e / (1 + math.e)
        return np.where(truthful == included, 1.0, -1.0)


class SubsampledGaussian:
    noise, rate, steps = 2.0, 0.25, 8
    claim = Claim(math.inf, DELTA, [[GaussianMechanism(noise, rate, steps)]])

    @property
    def epsilon(self):
        return self.loss_distribution().get_epsilon_for_delta(DELTA)

    @classmethod
    @cache
    def loss_distribution(cls):
        one_step = privacy_loss_distribution.from_gaussian_mechanism(
            cls.noise, sampling_prob=cls.rate, value_discretization_interval=1e-3
        )
        return one_step.self_compose(cls.steps)

    def curve(self, rate):
        return self.claim.curve(rate)

    def scores(self, rng, included):
        """The log-likelihood ratio."""
        shape = (self.steps, *included.shape)
        sums = included * (rng.random(shape) < self.rate) + self.noise * rng.normal(size=shape)
        return np.log1p(self.rate * np.expm1((sums - 0.5) / self.noise**2)).sum(axis=0)


def independent_runs(mechanism, rng):
    def sides(runs):
        return [mechanism.scores(rng, np.full((runs, 1), side)) for side in (False, True)]

    attack = Attack.fit(*sides(50))
    return IndependentRuns.of(*map(attack.scores, sides(500)))


def one_run(mechanism, rng):
    included = rng.random(300) < 0.5
    return OneRun(mechanism.scores(rng, included), included)


def runs_of_many_canaries(mechanism, rng):
    included = rng.random((200, 16)) < 0.5
    return RunsOfManyCanaries(mechanism.scores(rng, included), included)


MECHANISMS = [PureNoise(), RandomisedResponse(), SubsampledGaussian()]
# A low confidence makes a bound that is too bold show in few simulations.
CONFIDENCE, SIMULATIONS = 0.8, 150
MOST_FALSE_ALARMS = binom.isf(0.01, SIMULATIONS, 1 - CONFIDENCE)


def name_of(value):
    return getattr(value, "__name__", type(value).__name__)


@pytest.mark.parametrize("game", [independent_runs, one_run, runs_of_many_canaries], ids=name_of)
@pytest.mark.parametrize("mechanism", MECHANISMS, ids=name_of)
def test_no_bound_or_verdict_errs_more_often_than_its_confidence_allows(mechanism, game):
    rng, epsilon = np.random.default_rng(0), mechanism.epsilon
    played = [game(mechanism, rng) for _ in range(SIMULATIONS)]
    bounds = np.array([evidence.bound(DELTA, CONFIDENCE) for evidence in played])
    assert (bounds > epsilon).sum() <= MOST_FALSE_ALARMS
    assert sum(evidence.refutes(mechanism, CONFIDENCE) for evidence in played) <= MOST_FALSE_ALARMS
    assert np.median(bounds) >= 0.08 * epsilon


@pytest.mark.parametrize("mechanism", MECHANISMS, ids=name_of)
def test_the_one_run_bound_holds_without_a_correction_to_hide_behind(mechanism):
    rng, epsilon, too_high = np.random.default_rng(1), mechanism.epsilon, 0
    for _ in range(SIMULATIONS):
        included = rng.random(200) < 0.5
        correct = int(((mechanism.scores(rng, included) > 0) == included).sum())
        too_high += audit.one_run_bound(200, 200, correct, delta=DELTA, confidence=CONFIDENCE) > epsilon
    assert too_high <= MOST_FALSE_ALARMS


@pytest.mark.parametrize("mu", [0.0, 1.0])
def test_the_gaussian_bound_holds_for_gaussian_curves(mu):
    errors = np.random.default_rng(0).binomial(2000, norm.cdf(-mu / 2), (SIMULATIONS, 2))
    bounds = np.array(
        [audit.gaussian_dp_bound(*pair, 2000, delta=DELTA, confidence=CONFIDENCE) for pair in errors]
    )
    assert (bounds > 4.3772 * mu).sum() <= MOST_FALSE_ALARMS
    assert np.median(bounds) >= 0.85 * 4.3772 * mu


def test_the_gaussian_figure_is_no_bound_for_other_curves():
    errors = round(10_000 / (1 + math.e))
    assert audit.gaussian_dp_bound(errors, errors, 10_000, delta=DELTA) > RandomisedResponse.epsilon


def test_one_run_allows_for_a_mechanism_that_now_and_then_reveals_every_canary():
    def curve(delta):
        return lambda rate: max(0, 1 - delta - rate)

    assert not one_run_refutes(curve(0.06), 200, 200, 200)
    assert one_run_refutes(curve(0.001), 200, 200, 200)


def test_the_limit_on_a_mean_rate_holds_when_a_run_is_all_right_or_all_wrong():
    rates = (np.random.default_rng(0).random((SIMULATIONS, 20)) < 0.2).astype(float)
    assert sum(mean_rate_limit(runs, CONFIDENCE) < 0.2 for runs in rates) <= MOST_FALSE_ALARMS
    assert mean_rate_limit(np.ones(5), 0.95) == 1
    assert mean_rate_limit(np.full(1000, 0.4), 0.95) == pytest.approx(0.402, abs=1e-3)


RATES = np.array([1e-4, 1e-3, 0.01, 0.1, 0.3, 0.45, 0.7, 0.99])


def test_the_curve_of_full_batches_lies_just_below_the_gaussian_one():
    mu = budget_mu(1, DELTA)
    gap = norm.cdf(norm.isf(RATES) - mu) - Claim(1, DELTA, [[full_batch(mu, 7)]]).curve(RATES)
    assert (gap >= -1e-12).all()
    assert gap.max() < 1e-4


def test_the_curve_under_subsampling_lies_just_below_another_accountants():
    epsilons = np.linspace(0, 3, 300)
    room, growth = (
        1 - SubsampledGaussian.loss_distribution().get_delta_for_epsilon(epsilons),
        np.exp(epsilons),
    )
    theirs = np.maximum(room - growth * RATES[:, None], (room - RATES[:, None]) / growth).max(axis=1)
    gap = theirs - SubsampledGaussian.claim.curve(RATES)
    assert gap.min() > -1e-5
    assert gap.max() < 1e-4


def test_disjoint_stages_claim_the_worse_curve_and_not_the_composed_one():
    strong, weak = full_batch(0.3, 1), full_batch(0.4, 1)
    for alternatives, mu in (([[strong], [weak]], 0.4), ([[strong, weak]], 0.5)):
        assert Claim(9, DELTA, alternatives).curve(0.3) == pytest.approx(
            norm.cdf(norm.isf(0.3) - mu), abs=1e-4
        )


def test_halved_noise_passes_by_epsilon_alone_and_fails_against_the_curve():
    mu, rng = budget_mu(1, DELTA), np.random.default_rng(0)
    evidence = IndependentRuns.of(rng.normal(-mu, size=2000), rng.normal(mu, size=2000))
    assert evidence.bound(DELTA, 0.95) < 1
    assert evidence.refutes(Claim(1, DELTA, [[full_batch(mu, 1)]]), 0.95)


def test_the_roc_is_scikit_learns():
    from sklearn.metrics import roc_curve

    rng = np.random.default_rng(0)
    evidence = IndependentRuns.of(*rng.normal([[0], [1]], size=(2, 301)).round(1))
    expected = np.interp(RATES, *roc_curve(evidence.included, evidence.scores)[:2])
    assert evidence.true_positive_rates(RATES) == pytest.approx(expected)

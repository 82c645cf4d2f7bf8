"""Do 95% intervals hold the truth about 95% of the time? With 200 trials, chance alone gives 91% to 99%."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit, ndtr
from sklearn.linear_model import LogisticRegression

from mixmin.evaluation import bootstrap_auroc, bootstrap_perplexity
from mixmin.evaluation.calibration import calibration_of
from mixmin.evaluation.geometry import feature_change
from mixmin.evaluation.language import LanguageModelling
from mixmin.evaluation.measure import Scored
from mixmin.evaluation.published import from_histograms, public_edges
from mixmin.evaluation.regression import Errors
from mixmin.evaluation.significance import hanley_mcneil_p
from mixmin.evaluation.subgroups import compare_groups
from mixmin.privacy.accounting import budget_mu, full_batch
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.metrics import noisy_histograms
from tests.evaluation.cohorts import cohort, covers, measure_of, true_auroc

pytestmark = pytest.mark.slow

TRIALS, RESAMPLES = 200, 250
AT_EPSILON_1 = full_batch(budget_mu(1, 1e-5), 1)


def rates(trial):
    found = np.mean([trial(np.random.default_rng(seed)) for seed in range(TRIALS)], axis=0)
    print("rates:", found)
    return found


def test_resampling_units_covers_where_resampling_rows_does_not():
    def trial(rng):
        scored = cohort(rng, 200, most_records=8)
        found = [
            bootstrap_auroc(scored.labels, scored.outputs, units, resamples=RESAMPLES)[0].as_json()
            for units in (scored.owners, None)
        ]
        return [covers(one, true_auroc(1)) for one in found]

    by_unit, by_row = rates(trial)
    assert 0.91 <= by_unit <= 0.99
    assert by_row < 0.75


def test_every_metric_covers_for_a_calibrated_class_a_miscalibrated_one_and_their_mean():
    def draw(rng, num_units):
        scored = cohort(rng, num_units, (0.7, 1.5), most_records=3)
        return replace(scored, outputs=scored.outputs ** [1, 0.5])

    def metrics(scored, resamples):
        found = measure_of(scored).assess(scored, lambda: other, resamples)[0]
        return [list(own["metrics"].values()) for own in (*found["classes"].values(), found)]

    rng = np.random.default_rng(TRIALS)
    other = draw(rng, 200)
    truth = [[one["value"] for one in own] for own in metrics(draw(rng, 100_000), 1)]

    def trial(rng):
        return [
            list(map(covers, *pair)) for pair in zip(metrics(draw(rng, 300), RESAMPLES), truth, strict=True)
        ]

    assert (rates(trial) >= 0.9).all()


def test_paired_tests_reject_equal_models_rarely_and_unequal_ones_often():
    def trial(rng):
        labels = (rng.random(300) < 0.3).astype(int)
        shared = rng.normal(size=300) + labels
        one, equal, worse = (
            bootstrap_auroc(labels, shared + blur * rng.normal(size=300), resamples=RESAMPLES)[0]
            for blur in (0.4, 0.4, 2)
        )
        sizes = labels.sum(), 300 - labels.sum()
        return [
            p < 0.05
            for other in (equal, worse)
            for p in ((one - other).p_value(), hanley_mcneil_p(one, other, *sizes))
        ]

    found = rates(trial)
    assert found[:2] == pytest.approx([0.05, 0.05], abs=0.04)
    assert (found[2:] > 0.75).all()


def test_the_gap_between_groups_that_fare_alike_covers_zero():
    def trial(rng):
        scored = cohort(rng, 400, most_records=2)
        groups = {name: scored.owners % 4 == index for index, name in enumerate("wxyz")}
        return compare_groups(measure_of(scored), scored, groups, RESAMPLES)["gap"]["low"] == 0

    assert 0.9 <= rates(trial) <= 0.99


def test_geometry_covers():
    variances = 1 / np.arange(1, 41)

    def trial(rng):
        before = rng.normal(size=(200, 40)) * np.sqrt(variances)
        found = feature_change(before, 2 * before, np.arange(200), RESAMPLES)
        return [
            covers(found["displacement"], variances.sum()),
            covers(found["effective_dimension"], variances.sum() ** 2 / (variances**2).sum()),
        ]

    assert (rates(trial) >= 0.9).all()


def test_perplexity_covers_exactly_and_with_noise():
    publish = LanguageModelling().publisher(None, None)

    def trial(rng):
        owners = np.repeat(np.arange(1000), rng.integers(1, 5, 1000))
        tokens = rng.integers(20, 200, len(owners))
        losses = tokens * rng.normal(5, 0.7, 1000)[owners]
        exact = bootstrap_perplexity(losses, tokens, owners, resamples=RESAMPLES).as_json()
        scored = Scored(np.column_stack([losses, tokens]), np.empty((len(owners), 0)), owners, 1000)
        noisy = publish(scored, AT_EPSILON_1, SecretKey.insecure(int(rng.integers(2**32))))
        return covers(exact, np.exp(5)), covers(noisy["metrics"]["unit_perplexity"], np.exp(5))

    assert rates(trial) == pytest.approx([0.95, 0.95], abs=0.04)


@pytest.mark.parametrize(("num_units", "shift"), [(800, 1), (5000, 1), (5000, 0.3)])
def test_released_auroc_covers(num_units, shift):
    """With `shift`, the public scores that place the bins are far lower than the private ones."""
    separations = (0.5, 1, 2)
    public = cohort(np.random.default_rng(TRIALS), 512, separations, rate=0.15).outputs
    edges = public_edges(public * shift, num_units)

    def trial(rng):
        scored = cohort(rng, num_units, separations, rate=0.15, most_records=3)
        key = SecretKey.insecure(int(rng.integers(2**32)))
        noisy = noisy_histograms(scored.outputs, scored.labels, scored.owners, edges, AT_EPSILON_1, key)
        found = from_histograms(noisy, edges, "abc")
        each = [own["metrics"]["auroc"] for own in (*found["classes"].values(), found)]
        truths = [*true_auroc(separations), true_auroc(separations).mean()]
        point = (
            found["classes"]["b"]["thresholds"].get("specific")
            or found["classes"]["b"]["thresholds"]["balanced"]
        )
        caught = ndtr(0.5 - logit(point["threshold"]) + logit(0.15))
        return [
            *map(covers, each, truths),
            covers(point["sensitivity"], caught),
            each[-1]["high"] - each[-1]["low"],
        ]

    *covered, width = rates(trial)
    assert min(covered) >= 0.91
    assert width < (0.2 if num_units == 800 or shift != 1 else 0.05)


@pytest.mark.parametrize("num_units", [360, 5000])
def test_released_macro_auroc_covers_for_a_nearly_perfect_model(num_units):
    separations = (5, 5, 5)
    edges = public_edges(cohort(np.random.default_rng(TRIALS), 512, separations).outputs, num_units)

    def trial(rng):
        scored = cohort(rng, num_units, separations)
        key = SecretKey.insecure(int(rng.integers(2**32)))
        noisy = noisy_histograms(scored.outputs, scored.labels, scored.owners, edges, AT_EPSILON_1, key)
        macro = from_histograms(noisy, edges, "abc")["metrics"]["auroc"]
        assert 0 <= macro["low"] <= macro["value"] <= macro["high"] <= 1
        return covers(macro, true_auroc(5))

    assert rates(trial) >= 0.91


@pytest.mark.parametrize(("num_units", "often"), [(300, 0), (2000, 0.5), (20_000, 0.99)])
def test_a_sensitive_threshold_keeps_its_word(num_units, often):
    edges = public_edges(cohort(np.random.default_rng(TRIALS), 512, (1,), rate=0.15).outputs, num_units)

    def trial(rng):
        scored = cohort(rng, num_units, (1,), rate=0.15)
        key = SecretKey.insecure(int(rng.integers(2**32)))
        noisy = noisy_histograms(scored.outputs, scored.labels, scored.owners, edges, AT_EPSILON_1, key)
        point = from_histograms(noisy, edges, "a", 0.9)["classes"]["a"]["thresholds"].get("sensitive")
        return [bool(point), bool(point and ndtr(0.5 - logit(point["threshold"]) + logit(0.15)) < 0.9)]

    given, broken = rates(trial)
    assert given >= often
    assert broken <= 0.025


@pytest.mark.parametrize(("num_units", "often"), [(100, 0), (2000, 0.99)])
def test_a_prediction_interval_keeps_its_word(num_units, often):
    publish = Errors(lambda: 1.0).publisher(np.empty(0), num_units)

    def trial(rng):
        scored = Scored(
            np.zeros((num_units, 1)), rng.normal(0, 0.6, (num_units, 1)), np.arange(num_units), num_units
        )
        found = publish(scored, AT_EPSILON_1, SecretKey.insecure(int(rng.integers(2**32))))[
            "prediction_interval"
        ]
        return [bool(found), bool(found and 2 * ndtr(found["margin"] / 0.6) - 1 < found["coverage"])]

    given, broken = rates(trial)
    assert given >= often
    assert broken <= 0.025


def test_the_calibrations_slope_and_intercept_are_a_logistic_regressions():
    rng = np.random.default_rng(0)
    logits = rng.normal(-1, 2, 3000)
    labels = (rng.random(3000) < expit(0.5 * logits)).astype(np.int8)
    found = calibration_of(labels, expit(logits), np.arange(3000))
    assert found["slope"]["value"] == pytest.approx(
        LogisticRegression(C=1e9).fit(logits[:, None], labels).coef_.item(), rel=1e-2
    )
    assert covers(found["slope"], 0.5)
    assert expit(logits + found["intercept"]["value"]).mean() == pytest.approx(labels.mean())

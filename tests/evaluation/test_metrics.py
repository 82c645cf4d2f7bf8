from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from mixmin import InputError
from mixmin.evaluation import auroc, bootstrap_auroc, bootstrap_perplexity, macro_auroc
from mixmin.evaluation.bootstrap import Estimate
from mixmin.evaluation.calibration import calibration_of
from mixmin.evaluation.classification import Classification
from mixmin.evaluation.curves import roc_points
from mixmin.evaluation.measure import Scored
from mixmin.evaluation.ranking import Rankings
from mixmin.evaluation.significance import hanley_mcneil_error, hanley_mcneil_p
from mixmin.evaluation.thresholds import youden_thresholds
from tests.evaluation.cohorts import cohort, measure_of


def untidy(seed, decimals):
    """With ties, and with labels that are unknown."""
    rng = np.random.default_rng(seed)
    scored = cohort(rng, 120, (0.5, 1, 2), most_records=4)
    labels = np.where(rng.random(scored.labels.shape) < 0.1, -1, scored.labels)
    return replace(scored, outputs=scored.outputs.round(decimals), labels=labels)


def area_under_precision(truth, chance, **weights):
    precision, recall, _ = reference.precision_recall_curve(truth, chance, **weights)
    return reference.auc(recall, precision)


@pytest.mark.parametrize("decimals", [0, 1, 12])
def test_every_metric_agrees_with_scikit_learn(decimals):
    scored, other = untidy(0, decimals), untidy(1, decimals)
    found, _ = measure_of(scored).assess(scored, lambda: other, 100)
    thresholds = youden_thresholds(other.labels, other.outputs)
    expected = []
    for labels, scores, threshold in zip(scored.labels.T, scored.outputs.T, thresholds, strict=True):
        truth, chance = labels[labels >= 0], scores[labels >= 0]
        bins = np.minimum(chance * 10, 9).astype(int)
        errors = [abs((chance - truth)[bins == own].mean()) * (bins == own).mean() for own in set(bins)]
        expected.append(
            {
                "auroc": reference.roc_auc_score(truth, chance),
                "auprc": area_under_precision(truth, chance),
                "average_precision": reference.average_precision_score(truth, chance),
                "accuracy": reference.accuracy_score(truth, chance >= threshold),
                "sensitivity": reference.recall_score(truth, chance >= threshold),
                "specificity": reference.recall_score(truth, chance >= threshold, pos_label=0),
                "ppv": reference.precision_score(truth, chance >= threshold, zero_division=np.nan),
                "npv": reference.precision_score(
                    truth, chance >= threshold, pos_label=0, zero_division=np.nan
                ),
                "brier": reference.brier_score_loss(truth, chance),
                "ece": sum(errors),
            }
        )
    for own, wanted in zip(found["classes"].values(), expected, strict=True):
        defined = {name: None if np.isnan(value) else value for name, value in wanted.items()}
        assert {name: one["value"] for name, one in own["metrics"].items()} == pytest.approx(defined)
    for name, one in found["metrics"].items():
        assert one["value"] == pytest.approx(np.nanmean([wanted[name] for wanted in expected]))
    assert found["macro_auroc"] == pytest.approx(macro_auroc(scored.labels, scored.outputs))


@pytest.mark.parametrize("decimals", [1, 12])
def test_a_resample_is_the_metric_of_whole_units_repeated(decimals):
    scored = untidy(2, decimals)
    counts = np.random.default_rng(0).multinomial(120, np.full(120, 1 / 120), 4).T.astype(np.float32)
    found = Rankings(scored.labels, scored.outputs, scored.owners, 120, precision=True)(counts)
    for resample, drawn in enumerate(counts.T):
        rows = np.repeat(np.arange(len(scored.owners)), drawn[scored.owners].astype(int))
        rows = rows[scored.labels[rows, 1] >= 0]
        pair = scored.labels[rows, 1], scored.outputs[rows, 1]
        wanted = [
            reference.roc_auc_score(*pair),
            reference.average_precision_score(*pair),
            area_under_precision(*pair),
        ]
        assert [values[1, resample] for values in found.values()] == pytest.approx(wanted, abs=1e-5)


def test_a_class_without_positives_is_undefined_and_outside_the_means():
    scored = untidy(3, 12)
    scored.labels[:, 0], scored.labels[:, 1] = 0, -1
    found, _ = measure_of(scored).assess(scored, lambda: None, 100)
    assert found["auroc"]["a"] is found["auroc"]["b"] is None
    assert found["classes"]["a"]["metrics"]["auroc"] == {"value": None, "low": None, "high": None}
    assert found["metrics"] == found["classes"]["c"]["metrics"]
    assert np.isnan(macro_auroc([0, 0], [0.1, 0.2]))


def test_a_multiclass_decision_is_the_likeliest_class():
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=200)
    chances = np.array([rng.dirichlet(1 + np.eye(3)[label]) for label in truth])
    scored = Scored(chances, np.eye(3, dtype=np.int8)[truth], np.arange(200), 200)
    found = measure_of(scored, exclusive=True).assess(scored, lambda: None, 100)[0]["metrics"]
    assert found["accuracy"]["value"] == pytest.approx(reference.accuracy_score(truth, chances.argmax(1)))
    assert found["sensitivity"]["value"] == pytest.approx(
        reference.balanced_accuracy_score(truth, chances.argmax(1))
    )
    assert found["auroc"]["value"] == pytest.approx(
        reference.roc_auc_score(truth, chances, multi_class="ovr")
    )


def test_youden_finds_the_best_point_of_the_roc_curve():
    scored = cohort(np.random.default_rng(0), 300)
    truth, chance = scored.labels[:, 0], scored.outputs[:, 0]
    flagged = chance >= youden_thresholds(scored.labels, scored.outputs)[0]
    alarms, caught, _ = reference.roc_curve(truth, chance)
    assert flagged[truth == 1].mean() - flagged[truth == 0].mean() == pytest.approx(max(caught - alarms))


def test_the_figures_beside_a_threshold_are_its_own_and_no_test_unit_chose_it():
    test, other = (cohort(np.random.default_rng(seed), 200, (1,)) for seed in (0, 1))
    found = Classification(("a",), False).assess(test, lambda: other, 100)[0]["classes"]["a"]
    assert found["threshold"] == youden_thresholds(other.labels, other.outputs)[0]
    assert (
        found["metrics"]["sensitivity"]["value"]
        == (test.outputs[test.labels == 1] >= found["threshold"]).mean()
    )


def test_curves_keep_their_area_and_their_rates():
    scored = cohort(np.random.default_rng(0), 5000)
    truth, chance = scored.labels[:, 0], scored.outputs[:, 0]
    points = roc_points(truth, chance)
    assert len(points) <= 120
    assert (points[0], points[-1]) == ([0, 0], [1, 1])
    assert reference.auc(*np.transpose(points)) == pytest.approx(auroc(truth, chance)[0], abs=1e-3)
    observed, predicted = calibration_curve(truth, chance, n_bins=10, strategy="quantile")
    assert np.transpose(calibration_of(truth, chance, scored.owners)["calibration"])[:2] == pytest.approx(
        np.array([predicted, observed]), abs=1e-4
    )


def test_perplexity_is_over_tokens():
    found = bootstrap_perplexity([2.0, 9.0, 1.0], [1, 3, 2], ["a", "a", "b"], resamples=200)
    assert found.value == pytest.approx(np.exp(12 / 6))
    assert np.unique(found.resampled) == pytest.approx(np.exp([1 / 2, 2, 11 / 4]))


def test_fewer_resamples_pair_with_more():
    scored = untidy(0, 12)
    few, many = (
        bootstrap_auroc(scored.labels, scored.outputs, scored.owners, resamples=n) for n in (100, 700)
    )
    difference = (few - many).macro()
    assert difference.as_json() == {"value": 0, "low": 0, "high": 0}
    assert difference.p_value() == 1


def test_hanley_mcneil_gives_the_published_error():
    """The worked example of the 1982 paper: an area of 0.893 from 51 abnormal and 58 normal scans."""
    assert hanley_mcneil_error(0.893, 51, 58) == pytest.approx(0.032, abs=1e-3)
    same = Estimate(np.array(0.8), np.linspace(0.7, 0.9, 50))
    assert hanley_mcneil_p(same, same, 51, 58) == 1


@pytest.mark.parametrize(
    ("labels", "scores", "cause"),
    [([0, 1], [0.5], "must both be"), ([0, 1], [0.5, np.nan], "NaN"), ([0, 2], [0.1, 0.2], "must be 1, 0")],
)
def test_bad_arrays_are_named(labels, scores, cause):
    with pytest.raises(InputError, match=cause):
        auroc(labels, scores)

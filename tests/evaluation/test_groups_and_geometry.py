from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from mixmin import InputError
from mixmin.data.records import string_array
from mixmin.evaluation.geometry import _effective_dimension, feature_change, suggestion, utilisation
from mixmin.evaluation.language import LanguageModelling
from mixmin.evaluation.measure import Scored
from mixmin.evaluation.subgroups import compare_groups, groups_of
from tests.evaluation.cohorts import cohort, measure_of, true_auroc


def members(column, values, edges=()):
    return {
        name: np.flatnonzero(own).tolist()
        for name, own in groups_of(column, string_array(values), edges).items()
    }


def test_a_record_without_a_value_is_in_no_group():
    assert members("sex", ["F", "m", "", "f", "Unknown", "M"]) == {"F": [0, 3], "m": [1, 5]}


def test_numbers_go_in_bands():
    ages = ["39.9", "40", "069Y", "70", "018M", ""]
    assert members("PatientAge", ages) == {"under 40": [0, 4], "40 to under 70": [1, 2], "70 and over": [3]}
    assert members("age", ages, (18,)) == {"under 18": [4], "18 and over": [0, 1, 2, 3]}
    assert [len(own) for own in members("dosage", list(map(str, range(30)))).values()] == [10, 10, 10]
    assert list(members("stage", ["1", "2", "2"])) == ["1", "2"]
    with pytest.raises(InputError, match="holds no numbers"):
        members("sex", ["F"], (1,))


def test_rare_values_are_pooled():
    found = members("ward", [f"ward {number}" for number in [*range(20), *range(25)]])
    assert len(found) == 21
    assert found["(all others)"] == [40, 41, 42, 43, 44]


def test_groups_are_compared_on_shared_classes_and_small_ones_are_set_aside():
    rng = np.random.default_rng(0)
    scored = cohort(rng, 600, (2, 2))
    groups = {"good": scored.owners < 300, "bad": (scored.owners >= 300) & (scored.owners < 570)}
    groups["tiny"] = (scored.owners >= 570) & (scored.owners < 590)
    scored.outputs[groups["bad"]] = rng.random((270, 2))
    scored.outputs[groups["tiny"]] *= -1
    scored.labels[groups["bad"], 1] = 0

    found = compare_groups(measure_of(scored), scored, groups, 200)
    expected = [roc_auc_score(scored.labels[own, 0], scored.outputs[own, 0]) for own in groups.values()]
    assert [group["value"] for group in found["groups"].values()] == pytest.approx(expected)
    assert [group["too_small"] for group in found["groups"].values()] == [False, False, True]
    assert (found["classes"], found["worst"], found["num_records_without"]) == (["a"], "bad", 10)
    assert found["gap"]["value"] == pytest.approx(expected[0] - expected[1])
    assert found["gap"]["low"] > 0


def test_the_worst_perplexity_is_the_largest():
    losses = np.repeat([1.0, 2.0], 40)
    scored = Scored(np.column_stack([losses, np.ones(80)]), np.empty((80, 0)), np.arange(80), 80)
    found = compare_groups(LanguageModelling(), scored, {"easy": losses == 1, "hard": losses == 2}, 100)
    assert (found["worst"], found["gap"]["value"]) == ("hard", pytest.approx(np.e**2 - np.e))


def test_geometry_in_closed_form():
    """Points at ± each axis have a diagonal covariance, which a rotation and a shift do not change."""
    scales = np.array([3.0, 2.0, 1.0, 0.0])
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))[0]
    ball, oval = (np.vstack([axes, -axes]) @ rotation for axes in (np.eye(4), np.diag(scales)))
    found = feature_change(ball, oval + 5, np.arange(8), 100)
    assert found["effective_dimension_at_start"]["value"] == pytest.approx(4)
    assert found["effective_dimension"]["value"] == pytest.approx(14**2 / 98)
    assert found["displacement"]["value"] == pytest.approx(((scales - 1) ** 2).mean() + 4 * 25)
    assert found["spread_at_start"] == pytest.approx(1)


def test_a_resampled_dimension_is_that_of_the_eigenvalues():
    rng = np.random.default_rng(0)
    features, owners = rng.normal(3, 1, (60, 5)) * np.arange(1, 6), np.arange(60) % 20
    counts = rng.integers(0, 4, (20, 1))
    eigenvalues = np.linalg.eigvalsh(np.cov(features.T, fweights=counts[owners, 0]))
    expected = eigenvalues.sum() ** 2 / (eigenvalues**2).sum()
    assert _effective_dimension(features, owners)(counts) == pytest.approx([expected])


def test_the_gap_is_what_a_head_on_the_wrong_feature_loses():
    rng = np.random.default_rng(0)
    (training, features), labels = rng.normal(size=(2, 4000, 2)), np.arange(4000)[:, None] % 2
    training, features = training + labels * [1.5, 0.5], features + labels * [1.5, 0.5]
    scored = Scored(features[:, 1:], labels, np.arange(4000), 4000)
    measure = measure_of(scored)
    probed = measure.probe(lambda: (training, labels))(features)
    gap = utilisation(measure, scored, probed, 100)["utilisation_gap"]
    assert gap["value"] == pytest.approx(true_auroc(np.hypot(1.5, 0.5)) - true_auroc(0.5), abs=0.02)
    assert utilisation(measure, replace(scored, outputs=probed), probed, 100)["utilisation_gap"]["high"] == 0


def test_the_sentence_follows_the_geometry():
    before, owners = np.random.default_rng(0).normal(size=(100, 6)), np.arange(100)

    def said(after, **gap):
        return suggestion(
            feature_change(before, after, owners, 100) | ({"utilisation_gap": gap} if gap else {})
        )

    assert "Only the head" in said(before)
    assert "left its start" in said(before + 2)
    assert "fewer directions" in said(before * [1, 1, 0, 0, 0, 0])
    assert "refit_share" in said(before + 0.1, value=0.05, low=0.02)
    assert "chance explains" in said(before + 0.1, value=0.05, low=-0.01)
    assert "gains in the features" in said(before + 0.1, value=0.002, low=-0.01)

"""Scores that come a block at a time give the sums that they give when held whole."""

import numpy as np
import pytest

from mixmin.mixture import descend, learner
from mixmin.mixture.scores import LazyScores
from mixmin.privacy.accounting import full_batch
from mixmin.privacy.keys import SecretKey


def test_no_unit_is_cut_in_two_and_no_more_than_a_block_is_computed(monkeypatch):
    rng = np.random.default_rng(0)
    values, units, asked = 5 * rng.normal(size=(400, 3, 4)), rng.integers(90, size=400), []

    def sums(scores):
        seen = []
        public = {"num_units": 90, "prior": np.ones((3, 4)), "likelihood": "label"}
        noisy = {"mechanism": full_batch(1.0, 3), "key": SecretKey.insecure(0)}
        descend(scores, units, observer=lambda _, total: seen.append(total.copy()), **public, **noisy)
        return np.array(seen)

    whole = sums(values)
    monkeypatch.setattr(learner, "_NUMBERS_AT_ONCE", 10 * 12)
    assert sums(LazyScores(400, lambda rows: asked.append(len(rows)) or values[rows])) == pytest.approx(whole)
    assert max(asked) < 10 + np.bincount(units).max()

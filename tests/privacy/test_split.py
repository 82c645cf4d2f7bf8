"""Rule 1: split by unit, independently."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import kstest

from mixmin.privacy.keys import SecretKey, tag_units
from mixmin.privacy.split import Split

KEY = SecretKey.insecure(0)
PARTITIONS = ("weights", "finetune", "validation", "test")
shares = st.floats(0, 0.33)


def partitions(ids, split, key=KEY):
    held = np.array([split[name].holds(ids, key) for name in PARTITIONS])
    assert (held.sum(axis=0) == 1).all()
    return dict(zip(ids, held.argmax(axis=0), strict=True))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text(), min_size=2, max_size=30, unique=True), shares, shares, shares)
def test_adding_a_unit_moves_no_other(ids, weights, validation, test):
    split = Split(weights, validation, test)
    everyone = partitions(ids, split)
    assert partitions(ids[1:], split).items() <= everyone.items()
    assert partitions(ids[::-1], split) == everyone


@settings(derandomize=True, max_examples=30, deadline=None)
@given(shares, shares, shares)
def test_the_test_set_stays_when_other_shares_change(weights, validation, test):
    assert Split(weights, validation, test)["test"] == Split(0, 0, test)["test"]


def test_consecutive_ids_spread_evenly_and_by_the_key():
    ids = [str(number) for number in range(5000)]
    positions = KEY.uniform_per_unit(tag_units(ids), "split")
    assert kstest(positions, "uniform").pvalue > 0.01
    others = SecretKey.insecure(1).uniform_per_unit(tag_units(ids), "split")
    assert abs(np.corrcoef(positions, others)[0, 1]) < 0.05


def test_shares_must_leave_units_to_train_on():
    with pytest.raises(ValueError, match="leave some units"):
        Split(0.5, 0.3, 0.2)

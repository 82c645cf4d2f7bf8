"""The weights that need no private data."""

from dataclasses import replace

import numpy as np
import pytest

from mixmin.config.sections import Mixture
from mixmin.data.sources import Sources
from mixmin.errors import InputError
from mixmin.mixture.priors import as_table, from_table, starting_weights

OFFERED = np.array([[True, True, True], [True, False, True]])
SOURCES = replace(
    Sources.unsized(["Mass", "Edema"], ["a/mass", "a/Nodule", "b/Normal"], OFFERED),
    domains=np.array([0, 0, 1]),
    domain_sizes=np.array([100, 300]),
)
UNIFORM = [[1 / 3] * 3, [0.5, 0, 0.5]]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"prior": "uniform"}, UNIFORM),
        ({"method": "uniform"}, UNIFORM),
        ({"method": "natural"}, [[0.2, 0.2, 0.6], [0.25, 0, 0.75]]),
        ({"method": "fixed", "prior": "by_name"}, [[1, 0, 0], UNIFORM[1]]),
        ({}, [[0.9 + 0.1 / 3, 0.1 / 3, 0.1 / 3], UNIFORM[1]]),
        ({"method": "fixed", "prior": {"a/Nodule": 3, "b/Normal": 1}}, [[0, 0.75, 0.25], [0, 0, 1]]),
        ({"method": "fixed", "prior": {"Mass": {"b/Normal": 2}}}, [[0, 0, 1], UNIFORM[1]]),
    ],
)
def test_starting_weights(settings, expected):
    np.testing.assert_allclose(starting_weights(Mixture(**settings), SOURCES), expected)


def test_a_table_comes_back_as_it_went():
    weights = np.array([[0.2, 0.3, 0.5], [0.9, 0, 0.1]])
    np.testing.assert_allclose(from_table(as_table(weights, SOURCES), SOURCES, "prior"), weights)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"a/Nodul": 1}, "did you mean 'a/Nodule'"),
        ({"Mas": {"a/mass": 1}}, "did you mean 'Mass'"),
        ({"a/Nodule": 1}, "'Edema' needs a weight above 0"),
    ],
)
def test_a_table_that_cannot_be_used_is_refused(table, message):
    with pytest.raises(InputError, match=message):
        from_table(table, SOURCES, "prior")


def test_a_source_called_all_is_no_namesake_of_the_single_output():
    sources = Sources.unsized(["all"], ["web/All", "books"], np.ones((1, 2), dtype=bool))
    np.testing.assert_allclose(starting_weights(Mixture(), sources), [[0.5, 0.5]])

"""What `learn_mixture` accepts, returns and refuses."""

import math

import numpy as np
import pytest

from mixmin.errors import InputError
from mixmin.mixture import learn_mixture
from tests.mixture.problems import labels, sparse_truth

pytestmark = pytest.mark.filterwarnings("error")
CELLS = labels(sparse_truth(4), 120)
UNITS = np.arange(120) // 2


def learn(cells=CELLS, **settings):
    return learn_mixture(cells, **{"epsilon": 8, "delta": 1e-5, "insecure_seed": 0} | settings).weights


def test_lists_tensors_and_tables_are_read_like_arrays():
    import pandas as pd
    import torch

    expected = learn(units=UNITS)
    names = [f"patient {unit}" for unit in UNITS]
    for cells, units in [
        (CELLS.tolist(), names),
        (torch.tensor(CELLS, requires_grad=True), torch.tensor(UNITS)),
        (pd.DataFrame(CELLS), pd.Series([None, None, *names[2:]], dtype="string")),
    ]:
        np.testing.assert_array_equal(learn(cells, units=units), expected)
    np.testing.assert_array_equal(learn(CELLS[:, None], units=UNITS), [expected])


def test_ids_that_only_look_alike_are_different_units():
    ids = [7, "7", "007", 2**53, 2**53 + 1, 0.5] * 20
    np.testing.assert_array_equal(learn(units=ids), learn(units=list(range(6)) * 20))


@pytest.mark.parametrize("likelihood", ["label", "sequence"])
def test_order_and_a_constant_in_each_row_do_not_matter(likelihood):
    rng = np.random.default_rng(0)
    order, shifted = rng.permutation(120), CELLS - rng.uniform(0, 1e5, (120, 1))
    found = learn(shifted[order], units=UNITS[order], likelihood=likelihood)
    np.testing.assert_allclose(found, learn(units=UNITS, likelihood=likelihood), atol=1e-7)


@pytest.mark.parametrize("seed", range(150))
def test_any_cells_give_weights_on_the_simplex(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([0, 1, 2, 40]), rng.choice([1, 3]), rng.choice([1, 2, 9])
    cells = rng.normal(size=shape) * rng.choice([0, 1e-9, 1, 1e3, 1e300])
    spoiled = rng.random(shape) < rng.choice([0, 0.1, 1])
    cells[spoiled] = rng.choice([np.nan, np.inf, -np.inf], spoiled.sum())
    prior = rng.choice([0, 1e-300, 1, 1e300], shape[1:])
    prior[:, 0] = 1
    weights = learn(
        cells,
        units=rng.integers(10, size=shape[0]),
        epsilon=rng.choice([1e-6, 0.1, 1, 50, 1e6, math.inf], p=[0.2, 0.2, 0.3, 0.2, 0.05, 0.05]),
        num_units=rng.choice([None, 0.01, 10, 1e9]),
        likelihood=rng.choice(["label", "sequence"]),
        prior=prior,
    )
    np.testing.assert_allclose(weights.sum(axis=1), 1)
    assert (weights >= 0).all()
    np.testing.assert_array_equal(weights > 0, prior > 0)


def test_the_arguments_are_left_as_they_were():
    cells, prior = CELLS[:, None].copy(), np.ones((1, 4))
    cells.flags.writeable = prior.flags.writeable = False
    assert learn(cells, prior=prior).shape == (1, 4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"epsilon": bad}, "epsilon must be above 0") for bad in (0, -1, math.nan)),
        *(({"epsilon": bad}, "epsilon must be a number") for bad in (None, "one", [1, 2])),
        *(({"delta": bad}, "delta must be between 0 and 1") for bad in (0, 1, math.nan)),
        *(({"num_units": bad}, "num_units must be") for bad in (0, -5, math.nan, math.inf, "many")),
        *(
            ({"cells": bad}, r"must be \[records, k\]")
            for bad in ([], [1, 2], [[]], np.zeros((2,) * 4), None)
        ),
        *(({"cells": bad}, "rectangular array of numbers") for bad in ([[1, 2], [3]], [["a", "b"]], {})),
        *(({"units": bad}, "one id for each record") for bad in ([1, 2], 7, np.zeros((120, 2)), [{}] * 120)),
        *(({"prior": bad}, "prior must have shape") for bad in ([1, 1], np.ones((2, 4)))),
        *(({"prior": [bad, 0, 0, 0]}, "prior must be finite") for bad in (0, -1, math.nan, math.inf)),
        ({"likelihood": "labels"}, "'label' or 'sequence'"),
        ({"insecure_seed": "secret"}, "insecure_seed must be an integer"),
    ],
)
def test_bad_input_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        learn(**settings)


def test_an_error_quotes_nothing_private():
    with pytest.raises(InputError) as caught:
        learn([["Jane Roe", 0.0]])
    assert "Jane" not in str(caught.value)
    assert caught.value.__suppress_context__

"""Pretraining batches follow the mixture, in epochs, from any step."""

import numpy as np
import pytest

from mixmin.mixture.sampler import MixtureSampler

SHARES, SIZES = np.array([0.7, 0.0, 0.29, 0.01]), np.array([11, 5, 300, 3])


def sampler(seed=0):
    return MixtureSampler(SHARES, SIZES, batch_size=16, seed=seed)


@pytest.mark.parametrize("seed", range(3))
def test_domains_get_their_shares_and_records_their_turns(seed):
    one = sampler(seed)
    domains, places = np.concatenate([one.batch(step) for step in range(50)], axis=1)
    np.testing.assert_allclose(np.bincount(domains), 800 * SHARES, atol=2)
    assert 1 not in domains
    for domain, size in enumerate(SIZES):
        repeats = np.bincount(places[domains == domain], minlength=size)
        assert len(repeats) == size
        assert np.ptp(repeats) <= 1


def test_a_batch_depends_on_the_seed_and_its_step_alone():
    in_order, at_random = sampler(), sampler()
    batches = [in_order.batch(step) for step in range(20)]
    for step in (13, 2, 19, 19, 0):
        np.testing.assert_array_equal(at_random.batch(step), batches[step])
    assert not np.array_equal(sampler(1).batch(13), batches[13])

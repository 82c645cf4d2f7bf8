"""The fast normal sampler, against the normal distribution itself."""

import numpy as np
import pytest
from scipy import stats

from mixmin.privacy.keys import SecretKey, _box_muller

KEY = SecretKey.insecure(0)
FLOATS = pytest.mark.parametrize("dtype", [np.dtype(np.float32), np.dtype(np.float64)], ids=str)


@FLOATS
def test_the_body_and_the_tails_are_normal(dtype):
    normals = KEY.normals(4_000_001, dtype, "test")
    assert (normals.shape, normals.dtype) == ((4_000_001,), dtype)
    edges = np.r_[-np.inf, np.linspace(-4.4, 4.4, 89), np.inf]
    expected = np.diff(stats.norm.cdf(edges)) * len(normals)
    assert stats.chisquare(np.histogram(normals, edges)[0], expected).pvalue > 1e-3


@FLOATS
@pytest.mark.parametrize("power", [1, 2])
def test_no_lag_is_correlated(dtype, power):
    values = stats.zscore(KEY.normals(2**17, dtype, "test").astype(np.float64) ** power)
    correlations = np.fft.irfft(np.abs(np.fft.rfft(values)) ** 2)[1:] / len(values)
    assert np.abs(correlations).max() < 5.5 / np.sqrt(len(values))


@pytest.mark.parametrize("count", [1, 2, 3])
def test_small_draws_are_normal_and_independent(count):
    draws = np.array([KEY.normals(count, np.dtype(np.float64), "test", step) for step in range(2000)])
    assert stats.kstest(draws.sum(1) / np.sqrt(count), "norm").pvalue > 1e-3


@FLOATS
def test_extreme_bits_give_the_exact_radius(dtype):
    words = np.array([0, 1, -(2**20), 2**40, 2**63 - 1, -(2**63)], "<i8")
    pairs = np.empty((2, len(words)), dtype)
    _box_muller(words.tobytes() + bytes(len(words) * dtype.itemsize), pairs)
    chances = np.minimum((np.abs(words.astype(np.float64)) + 0.5) / 2**63, 1)
    np.testing.assert_allclose(pairs[0], stats.rayleigh.isf(chances), rtol=1e-6)
    assert pairs[0, 0] > 9.4


def test_a_draw_follows_from_the_key_and_the_labels():
    def draw(key, step):
        return key.normals(5, np.dtype(np.float32), "noise", step)

    assert np.array_equal(draw(KEY, 1), draw(SecretKey.insecure(0), 1))
    assert not np.isin(draw(KEY, 1), [draw(KEY, 2), draw(SecretKey.insecure(1), 1)]).any()
    assert KEY.normals(0, np.dtype(np.float32), "noise").shape == (0,)

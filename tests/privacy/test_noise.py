"""The noise on its grid, against the normal distribution and against exact arithmetic."""

import numpy as np
import pytest
from scipy import stats

from mixmin.privacy import noise as module
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.noise import Noise

KEY = SecretKey.insecure(0)


def noisy(total, deviation=1.3, key=KEY):
    return Noise(deviation, total.size, key).added_to(total)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("total", [0, 0.3, -1234.56])
def test_each_grid_point_is_as_likely_as_under_a_rounded_normal(dtype, total):
    values, grid = noisy(np.full(2_000_001, total, dtype)), 2**-4
    assert values.dtype == dtype
    assert np.array_equal(values / grid, np.round(values / grid))
    assert not np.signbit(values[values == 0]).any()
    edges = np.r_[-np.inf, (np.arange(-88, 88) + round(total / grid) + 0.5) * grid, np.inf]
    expected = np.diff(stats.norm.cdf(edges, float(dtype(total)), 1.3)) * len(values)
    assert stats.chisquare(np.histogram(values, edges)[0], expected).pvalue > 1e-3


@pytest.mark.parametrize("power", [1, 2])
def test_no_lag_is_correlated(power):
    values = stats.zscore(noisy(np.zeros(2**17)) ** power)
    correlations = np.fft.irfft(np.abs(np.fft.rfft(values)) ** 2)[1:] / len(values)
    assert np.abs(correlations).max() < 5.5 / np.sqrt(len(values))


@pytest.mark.parametrize("count", [1, 2, 3])
def test_small_draws_are_normal_and_independent(count):
    draws = np.array([noisy(np.zeros(count), 1, KEY.derive(step)) for step in range(2000)])
    assert stats.kstest(draws.sum(1) / np.sqrt(count), "norm").pvalue > 1e-3


def test_single_precision_stays_within_half_of_its_margin(monkeypatch):
    """The guarantee rests on this, at the largest deviation for a grid."""
    size, seen, nearest = 2**22 + 5, [], Noise.nearest
    noise, total = Noise(1.999, size, KEY), np.random.default_rng(0).normal(0, 50, size).astype(np.float32)
    fast, single = noise.added_to(total), noise.normals()
    monkeypatch.setattr(Noise, "nearest", lambda *call: seen.append(call[2]) or nearest(*call))
    assert np.array_equal(fast, noise.settled(np.arange(size), total))
    assert np.nanmax(np.abs(single - seen[0])) < module._SINGLE_MARGIN / 2
    assert np.isnan(single).mean() < 3e-4


def test_interval_arithmetic_gives_what_the_fast_ways_do(monkeypatch):
    total = np.random.default_rng(0).normal(0, 1e4, 201)
    fast = noisy(total)
    monkeypatch.setattr(module, "_DOUBLE_MARGIN", 0.5)
    assert np.array_equal(fast, Noise(1.3, len(total), KEY).settled(np.arange(len(total)), total))


def test_a_sum_that_is_moved_to_a_tie_is_still_settled_to_the_last_bit():
    low, high, start = np.zeros(1), np.full(1, 2.0**-4), noisy(np.zeros(1))
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if noisy(middle) == start else (low, middle)
    assert high - low < 1e-17
    assert (noisy(low), noisy(high)) == (start, start + 2**-4)


def test_a_draw_follows_from_the_key_and_keeps_the_shape():
    total = np.zeros((5, 10), np.float32)
    assert np.array_equal(noisy(total), noisy(total, key=SecretKey.insecure(0)))
    assert (noisy(total) != noisy(total, key=SecretKey.insecure(1))).mean() > 0.9
    assert (noisy(total).shape, noisy(total[:0]).shape) == ((5, 10), (0, 10))
    with pytest.raises(ValueError, match="not finite"):
        noisy(np.array([np.nan]))

"""What a table's columns hold, where neither the config nor public data says.

Guarantee: that of the mechanism, one full-batch step whose μ² the columns share equally. Each column spends
its part on histograms that are chosen in turn, which Gaussian DP allows. A unit has a total weight of at most
1 in each. The histogram of categories has a bin only for those that occur, so it is released above a
threshold that a bin of one unit passes with the mechanism's chance of failure (Wilkins et al., 2024).
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from mixmin.privacy.keys import SecretKey
from mixmin.privacy.mechanism import GaussianMechanism

Array = NDArray[np.float64]

FEWEST_UNITS, LONGEST_NAME, MOST_CATEGORIES = 10, 200, 200
_ROUNDS, _FEWEST_BINS, _MOST_BINS = 4, 4, 32
_LEAST_TEXT, _CLEAR_OF_NOISE = 0.05, 3.0


class Cells(NamedTuple):
    """One column of the records."""

    numbers: NDArray[np.floating]
    """NaN where a cell is missing, and infinity where it is text."""
    texts: Iterable[str | None]
    """Each cell as a category. They are asked for only if the column holds categories."""
    kind: Literal["number", "category"] | None


@dataclass(frozen=True)
class Found:
    filled: float
    """The share of the cells."""
    error: float = 0.0
    """The noise in a share of the filled ones."""
    values: Array = field(default_factory=lambda: np.empty(0))
    shares: Array = field(default_factory=lambda: np.empty(0))
    """Of the filled cells, for each of the values or the categories."""
    categories: tuple[str, ...] = ()


def find_columns(
    columns: Sequence[Cells],
    owners: NDArray[np.intp],
    expected_units: float,
    mechanism: GaussianMechanism,
    key: SecretKey,
) -> Iterator[Found]:
    """`expected_units` and the columns' kinds must be public."""
    if (mechanism.sample_rate, mechanism.steps) != (1, 1):
        raise ValueError("the columns are found in one step on the full batch")
    noise, weights = mechanism.noise_multiplier * math.sqrt(len(columns)), 1 / np.bincount(owners)[owners]
    for at, cells in enumerate(columns):
        own, rounds_left = key.derive("column", at), _ROUNDS
        if cells.kind != "category":
            rounds = _refined(cells.numbers, weights, expected_units, noise * math.sqrt(_ROUNDS), own)
            found, holds_text = next(rounds)
            if cells.kind == "number" or not holds_text:
                yield [found, *(later for later, _ in rounds)][-1]
                continue
            rounds_left -= 1
        last = GaussianMechanism(
            noise * math.sqrt(_ROUNDS / rounds_left), 1, 1, mechanism.failure / len(columns)
        )
        counts = common_categories(cells.texts, owners, last, own.derive("categories"))
        filled = max(sum(counts.values()), 1e-9, 0 if cells.kind else found.filled * expected_units)
        shares = np.array([*counts.values()]) / filled
        yield Found(
            min(filled / expected_units, 1),
            0.0,
            np.arange(len(counts), dtype=np.float64),
            shares,
            tuple(counts),
        )


def common_categories(
    texts: Iterable[str | None], owners: NDArray[np.intp], mechanism: GaussianMechanism, key: SecretKey
) -> dict[str, float]:
    """Noisy counts of units, the highest first. A unit counts for its own commonest category alone, so that
    it can add one bin at most."""
    texts = list(texts)
    names = sorted({text for text in texts if text and len(text) <= LONGEST_NAME})
    places: dict[str | None, int] = {name: at for at, name in enumerate(names)}
    codes = np.fromiter((places.get(text, -1) for text in texts), np.int64, len(texts))
    pairs, sizes = np.unique((owners * len(names) + codes)[codes >= 0], return_counts=True)
    units, codes = np.divmod(pairs[np.argsort(-sizes, kind="stable")], max(len(names), 1))
    counts = Counter(names[code] for code in codes[np.unique(units, return_index=True)[1]].tolist())
    if not (names := sorted(counts)):
        return {}
    noisy = mechanism.add_noise(np.array([counts[name] for name in names], dtype=np.float64), 1.0, key, 0)
    passed = np.flatnonzero(noisy >= threshold(mechanism))
    return {
        names[at]: float(noisy[at])
        for at in passed[np.argsort(-noisy[passed], kind="stable")][:MOST_CATEGORIES]
    }


def threshold(mechanism: GaussianMechanism) -> float:
    """A tenth of a deviation covers the noise's rounding to its grid."""
    deviations = 0.1 - float(ndtri(mechanism.failure)) if mechanism.noise_multiplier else 0.0
    return max(1 + deviations * mechanism.noise_multiplier, FEWEST_UNITS)


def _refined(
    numbers: NDArray[np.floating], weights: Array, expected_units: float, noise: float, key: SecretKey
) -> Iterator[tuple[Found, bool]]:
    """After each round, the distribution and whether the column holds text. A round's bins are the quantiles
    of the last one's estimate, so each looks closer at where the numbers lie."""
    (values, shares), mechanism, known = _prior(), GaussianMechanism(noise, 1, _ROUNDS), np.isfinite(numbers)
    places = np.searchsorted((values[1:] + values[:-1]) / 2, numbers[known])
    exact, texts = np.bincount(places, weights[known], len(values)), weights[np.isinf(numbers)].sum()
    # Most columns are nearly full.
    filled, doubt = 0.9 * expected_units, (0.4 * expected_units) ** 2
    for step in range(_ROUNDS):
        starts = _bins(shares, int(np.clip(filled / max(3 * noise, 1), _FEWEST_BINS, _MOST_BINS)))
        noisy = mechanism.add_noise(np.append(np.add.reduceat(exact, starts), texts), 1.0, key, step)
        counts, text = noisy[:-1], float(noisy[-1])
        trust = doubt / (doubt + len(counts) * noise**2 + 1e-9)
        filled = float(
            np.clip(filled + trust * (counts.sum() - filled), max(noise, 1e-9), max(expected_units, noise))
        )
        doubt *= 1 - trust
        before = np.add.reduceat(shares, starts)
        after = _updated(before, counts / filled, noise / filled)
        shares = shares * np.repeat(after / before, np.diff(starts, append=len(values)))
        holds_text = text > max(_CLEAR_OF_NOISE * noise, _LEAST_TEXT * (text + filled))
        whole = max(counts.sum(), 0) + text if holds_text else filled
        yield Found(min(whole / expected_units, 1), noise / filled, values, shares), holds_text


def _bins(shares: Array, count: int) -> NDArray[np.intp]:
    """Where each starts. A value that is common has one to itself."""
    cuts = np.searchsorted(np.cumsum(shares), np.arange(1, count) / count)
    starts = np.concatenate([[0], cuts, cuts[shares[cuts] > 0.5 / count] + 1])
    return np.unique(starts[starts < len(shares)])


def _updated(before: Array, seen: Array, error: float) -> Array:
    """James and Stein's estimate, projected onto the distributions. No bin is ruled out for good."""
    change = seen - before - (seen - before).mean()
    trust = max(0.0, 1 - (len(before) - 1) * error**2 / (float(change @ change) or 1.0))
    moved = before + trust * change
    level = ((np.cumsum(np.sort(moved)[::-1]) - 1) / np.arange(1, len(moved) + 1)).max()
    after = np.maximum(moved - level, before * np.clip(error, 1e-6, 0.2))
    return np.asarray(after / after.sum())


@cache
def _prior() -> tuple[Array, Array]:
    """A fixed grid of numbers with three digits, or four where years and dates lie, and how usual each is."""
    decades = [
        np.arange(10 ** (digits - 1), 10**digits) * 10.0 ** (power + 1 - digits)
        for power in range(-7, 19)
        for digits in [4 if power in (3, 4) else 3]
    ]
    sizes = np.concatenate(decades).astype(np.float32).astype(np.float64)
    logs = np.log10(sizes)
    shares = np.gradient(logs) / (1 + ((logs - 1.4) / 1.3) ** 2) ** 2
    shares *= 0.7 / shares.sum()
    counted = 0.06 * np.isin(sizes, range(1, 11)) / sizes
    values = np.concatenate([-sizes[::-1], [0], sizes])
    shares = np.concatenate([0.08 * (shares + counted)[::-1], [0.14], shares + counted])
    return values, shares / shares.sum()

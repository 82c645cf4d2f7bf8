"""Choosing the best of several candidates by their losses on private units."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mixmin.privacy.accounting import full_batch
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.mechanism import GaussianMechanism, Observer

Array = NDArray[np.float64]

LARGEST_LOSS = 20.0
"""In nats for a label or a token: far worse than guessing."""

_STEPS = 5
_NUM_BINS, _BIN_RATIO = 12, 3.0
_DEVIATIONS_OF_DOUBT = 3.0


@dataclass(frozen=True, eq=False)
class Selection:
    """The noisy comparison of the candidates. The guarantee covers all of it."""

    totals: Array
    """Each candidate's loss less the mean of all candidates', summed over the units."""
    noise: float
    """The standard deviation of the noise on each total."""

    @property
    def best(self) -> int:
        return int(np.argmin(self.totals))


def plan_selection(mu: float) -> GaussianMechanism:
    """The mechanism for `choose_best` that spends exactly `mu`, on any number of candidates."""
    return full_batch(mu, _STEPS)


def choose_best(
    losses: ArrayLike,
    units: ArrayLike,
    *,
    mechanism: GaussianMechanism,
    key: SecretKey,
    what_if: ArrayLike | None = None,
    observer: Observer | None = None,
) -> Selection:
    """Compare m candidates by [records, m] losses, with `units` an integer for each record.

    A unit's vector is the mean of its records' losses, less its mean over the candidates: what makes a unit
    hard for all of them takes none of the clip norm. How far candidates differ is not known beforehand, so
    the first step is a histogram of these vectors' norms, which sets the clip norm. The others sum them.

    A rare label's positives are too few to show in that histogram, and clipping them would hand the choice to
    a candidate that never predicts one. `what_if` counters that: it has the losses had each record's label
    been another, and a unit counts in the histogram by the larger of its two norms.

    Guarantee: that of `mechanism`, for adding or removing all records of one unit, whatever they hold, since
    a unit adds 1 to one bin and then one clipped vector to each sum. `key` must be secret and used once, and
    a record's rows may depend on that record and on the candidates alone. It does not cover the candidates
    themselves: the choice depends on all of them, so whoever publishes it pays for all that were trained.
    """
    if mechanism.sample_rate != 1 or mechanism.steps < 2:
        raise ValueError("a selection takes at least two steps on the full batch")
    vectors = _centred(unit_losses(losses, units))
    reach = norms = np.linalg.norm(vectors, axis=1)
    if what_if is not None:
        reach = np.maximum(norms, np.linalg.norm(_centred(unit_losses(what_if, units)), axis=1))

    def release(total: Array, clip_norm: float, step: int) -> Array:
        noisy = mechanism.add_noise(total, clip_norm, key, step)
        if observer is not None:
            observer(step, noisy)
        return noisy

    edges = LARGEST_LOSS * math.sqrt(vectors.shape[1]) / 2 / _BIN_RATIO ** np.arange(_NUM_BINS)
    bins = (reach[:, None] <= edges[1:]).sum(axis=1)
    counts = release(np.bincount(bins, minlength=_NUM_BINS).astype(np.float64), 1.0, 0)
    # The highest bin that clearly has units. Those above it are too few to be worth more noise.
    occupied = counts > _DEVIATIONS_OF_DOUBT * mechanism.noise_multiplier
    clip_norm = float(edges[np.argmax(occupied if occupied.any() else counts)])

    total = (clip_norm / np.maximum(norms, clip_norm)) @ vectors
    sums = [release(total, clip_norm, step) for step in range(1, mechanism.steps)]
    return Selection(np.mean(sums, axis=0), mechanism.noise_multiplier * clip_norm / math.sqrt(len(sums)))


def unit_losses(losses: ArrayLike, units: ArrayLike) -> Array:
    """[units, m] means. A loss that is not a number counts as the largest, so what has diverged loses."""
    cells, units = np.asarray(losses, dtype=np.float64), np.asarray(units)
    if cells.ndim != 2 or not cells.shape[1] or units.shape != cells.shape[:1]:
        raise ValueError("expected losses of shape [records, candidates], and one unit for each record")
    cells = np.clip(np.where(np.isnan(cells), LARGEST_LOSS, cells), 0, LARGEST_LOSS)
    _, owners, sizes = np.unique(units, return_inverse=True, return_counts=True)
    means = np.zeros((len(sizes), cells.shape[1]))
    np.add.at(means, owners, cells / sizes[owners, None])
    return means


def _centred(rows: Array) -> Array:
    return np.asarray(rows - rows.mean(axis=1, keepdims=True))

"""What the learner reads of a record when public labels stand in for the outputs, and what it expects to see.

A rare label's likelihood is nearly all base rate, so it favours the rarest source whatever that depicts. What
tells sources apart is how their proxies score the positives.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from mixmin.mixture.scores import Array

COUNT_WEIGHT = 0.2
"""What counts a record, beside its direction of length 1. A count is one number, and needs little."""
_MAX_DIRECTIONS = 64
_LARGEST_FALL, _RIDGE = 10, 0.003
_TINY = 1e-9


@dataclass(frozen=True, eq=False)
class Reference:
    """All proxies' predictions for a sample of each domain of public records. Nothing here is private."""

    probabilities: Array
    """[records, labels], for the labels of all domains side by side, strictly between 0 and 1."""
    own: NDArray[np.bool_]
    """[records, labels]: whether the record is from the label's domain."""
    labels: NDArray[np.int64]
    """[outputs, sources]: the label that the source offers the output. Any will do where it offers none."""

    def statistics(self, probabilities: Array, positive: NDArray[np.bool_]) -> Array:
        """[records, outputs + 1, directions + 1], each record's from its own row of both arguments.

        A record's direction and its count stand in the row of each output for which it is positive, or else
        in the last row. All rows together thus show how the private records differ from the public ones.
        """
        rows = np.column_stack([positive, ~positive.any(axis=1)])
        columns = np.column_stack([self.directions(probabilities), np.full(len(positive), COUNT_WEIGHT)])
        return np.asarray(rows[:, :, None] * columns[:, None], dtype=np.float64)

    def directions(self, probabilities: Array) -> Array:
        """The standardised logits on their principal axes, at length 1."""
        mean, axes = self._standardisation
        scores = (logit(probabilities) - mean) @ axes
        return np.asarray(scores / np.maximum(np.linalg.norm(scores, axis=1, keepdims=True), _TINY))

    @cached_property
    def num_positives(self) -> Array:
        """[labels], as the proxies expect them in the sample."""
        return np.asarray((self.probabilities * self.own).sum(axis=0))

    @cached_property
    def rates(self) -> Array:
        return np.asarray(self.num_positives / self.own.sum(axis=0))

    def rates_at(self, mean: Array) -> Array:
        """What the proxies would predict for records with this mean direction, by a linear fit."""
        moved = self.rates + (mean - self.mean) @ self._slopes
        return np.asarray(moved.clip(self.rates / _LARGEST_FALL, 1))

    @cached_property
    def shifts(self) -> Array:
        """[labels, directions]: the mean direction of a label's positives, less that of its whole domain.

        The proxy's probabilities stand for the labels, which it has seen and would flatter.
        """
        shares = self.own * (self.probabilities / self.num_positives - 1 / self.own.sum(axis=0))
        return np.asarray(shares.T @ self._public_directions)

    @cached_property
    def mean(self) -> Array:
        return np.asarray(self._public_directions.mean(axis=0))

    @cached_property
    def variances(self) -> Array:
        return np.asarray(self._public_directions.var(axis=0) + _TINY)

    @cached_property
    def _slopes(self) -> Array:
        centred = self._public_directions - self.mean
        covariance = centred.T @ centred + _RIDGE * len(centred) * np.eye(len(self.mean))
        return np.asarray(np.linalg.solve(covariance, centred.T @ self.probabilities), dtype=np.float64)

    @cached_property
    def _public_directions(self) -> Array:
        return self.directions(self.probabilities)

    @cached_property
    def _standardisation(self) -> tuple[Array, Array]:
        logits = logit(self.probabilities)
        mean, spread = logits.mean(axis=0), logits.std(axis=0)
        # A proxy that has learned nothing gives every record the same score.
        scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > _TINY)
        axes = np.linalg.svd((logits - mean) * scale, full_matrices=False)[2][:_MAX_DIRECTIONS]
        return mean, (axes * scale).T

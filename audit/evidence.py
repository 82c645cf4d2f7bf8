"""An attack's scores from the three kinds of game, each with the statistics that are valid for it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from audit import bounds
from audit.bounds import Array
from audit.claim import Claim

# The shares of the canaries that a single run guesses at. Each is a test, and they share the risk.
_GUESSED_SHARES = 0.9 / 3.0 ** np.arange(5)


@dataclass(frozen=True)
class Evidence(ABC):
    """A score for each trial, higher where the attacker believes in the canary, and whether it was there."""

    scores: Array
    included: NDArray[np.bool_]

    @abstractmethod
    def bound(self, delta: float, confidence: float) -> float:
        """A lower bound on ε that is valid for any mechanism."""

    @abstractmethod
    def refutes(self, claim: Claim, confidence: float) -> bool:
        """Whether the attack made fewer errors than the claim allows. Valid for any mechanism."""

    def gaussian_bound(self, delta: float, confidence: float) -> float | None:
        """The ε shown if the trade-off curve is Gaussian. It needs a game that gives error rates."""
        return None

    def point(self, confidence: float) -> dict[str, float] | None:
        """An upper limit on the attack's false-positive rate and a lower one on its true-positive rate."""
        return None

    def perfect(self) -> Self:
        """The same trials under an attack that is never wrong."""
        return replace(self, scores=np.where(self.included, 1.0, -1.0))

    def true_positive_rates(self, false_positive_rates: Array) -> Array:
        """The ROC. Guesses between equal scores are taken to be random."""
        _, ranks = np.unique(-self.scores.ravel(), return_inverse=True)
        false, true = (
            np.cumsum(np.append(0, np.bincount(ranks, side.ravel()))) / max(side.sum(), 1)
            for side in (~self.included, self.included)
        )
        return np.asarray(np.interp(false_positive_rates, false, true))


class _ErrorRates(Evidence):
    """The attack guesses that a canary was there where its score is above 0."""

    @abstractmethod
    def limits(self, confidence: float) -> tuple[float, float]:
        """Upper limits on the false-positive and the false-negative rate."""

    def bound(self, delta: float, confidence: float) -> float:
        return bounds.epsilon_from_rates(*self.limits(confidence), delta)

    def gaussian_bound(self, delta: float, confidence: float) -> float:
        return bounds.gaussian_epsilon_from_rates(*self.limits(confidence), delta)

    def point(self, confidence: float) -> dict[str, float]:
        false_positive, false_negative = self.limits(confidence)
        return {"fpr": false_positive, "tpr": 1 - false_negative}

    def refutes(self, claim: Claim, confidence: float) -> bool:
        false_positive, false_negative = self.limits(confidence)
        return bool(false_negative < claim.curve(false_positive))


class IndependentRuns(_ErrorRates):
    """A trial is a run, and there are as many with the canary as without."""

    @classmethod
    def of(cls, absent: Array, present: Array) -> IndependentRuns:
        return cls(np.concatenate([absent, present]), np.repeat([False, True], len(absent)))

    def limits(self, confidence: float) -> tuple[float, float]:
        wrong = (self.scores > 0) != self.included
        errors = int(wrong[~self.included].sum()), int(wrong[self.included].sum())
        return bounds.error_limits(*errors, len(wrong) // 2, confidence)


class RunsOfManyCanaries(_ErrorRates):
    """[runs, canaries], each included by a fair coin. Only the runs are taken to be independent.

    The mean error rate is half the sum of the two kinds. The claim's curve is convex and symmetric, so if
    it holds for each canary, it holds for an attack that has this mean as both of its rates.
    """

    def limits(self, confidence: float) -> tuple[float, float]:
        limit = bounds.mean_rate_limit(((self.scores > 0) != self.included).mean(axis=1), confidence)
        return limit, limit


class OneRun(Evidence):
    """A trial is a canary, included by a fair coin. The highest scores are guessed in, and the lowest out."""

    def bound(self, delta: float, confidence: float) -> float:
        each = corrected(confidence, len(_GUESSED_SHARES))
        return max(bounds.one_run_bound(*counts, delta=delta, confidence=each) for counts in self._counts())

    def refutes(self, claim: Claim, confidence: float) -> bool:
        each = corrected(confidence, len(_GUESSED_SHARES))
        return any(bounds.one_run_refutes(claim.curve, *counts, confidence=each) for counts in self._counts())

    def _counts(self) -> list[tuple[int, int, int]]:
        """The canaries, the guesses and the hits."""
        ranked, total = self.included[np.argsort(self.scores, kind="stable")], len(self.scores)
        halves = (total * _GUESSED_SHARES / 2).astype(int).tolist()
        return [
            (total, 2 * half, int((~ranked[:half]).sum() + ranked[total - half :].sum())) for half in halves
        ]


@dataclass(frozen=True)
class Finding:
    """One attack on the mechanism, and the same on the mechanism without its noise."""

    canary: str
    view: str
    evidence: Evidence
    control: Evidence


def corrected(confidence: float, tests: int) -> float:
    """The confidence at which each of several tests must be run (Bonferroni)."""
    return 1 - (1 - confidence) / tests

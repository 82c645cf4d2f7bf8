"""From what an attacker measures to a guess. It is fitted on practice runs, which no bound counts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from audit.bounds import Array, gaussian_mu, rate_limit

# Far stricter than any reported bound, so that luck in a tail does not draw the threshold there.
_RISK_IN_PRACTICE = 1e-4


@dataclass(frozen=True)
class Attack:
    """Guesses that the canary was there where the score is above 0."""

    direction: Array
    threshold: float

    @classmethod
    def fit(cls, absent: Array, present: Array) -> Attack:
        """From [runs, features] on each side. Runs that are paired by their noise teach it most."""
        direction = _discriminant(absent, present)
        return cls(direction, _best_threshold(_project(absent, direction), _project(present, direction)))

    @classmethod
    def balanced(cls, absent: Array, present: Array) -> Attack:
        """The same direction, with the threshold half way, where both kinds of error together are fewest."""
        direction = _discriminant(absent, present)
        return cls(direction, float(direction @ (absent.mean(axis=0) + present.mean(axis=0))) / 2)

    def scores(self, features: Array) -> Array:
        return _project(features, self.direction) - self.threshold


def _project(features: Array, direction: Array) -> Array:
    # A matrix product may round equal rows differently, and a threshold could then tell them apart.
    return np.asarray((features * direction).sum(axis=-1))


def _discriminant(absent: Array, present: Array) -> Array:
    """Fisher's, with the correlations shrunk the more, the fewer runs there are for each feature."""
    shift = present.mean(axis=0) - absent.mean(axis=0)
    residuals = np.concatenate([absent - absent.mean(axis=0), present - present.mean(axis=0)])
    spread = residuals.std(axis=0) + 1e-6 * np.abs(shift) + 1e-12
    num_runs, num_features = residuals.shape
    _, values, axes = np.linalg.svd(residuals / spread, full_matrices=False)
    ridge, wanted = 4 * num_features / num_runs, shift / spread
    variances = values**2 / num_runs
    return np.asarray((wanted - axes.T @ (variances / (variances + ridge) * (axes @ wanted))) / spread)


def _best_threshold(absent: Array, present: Array) -> float:
    """The one at which these runs show the largest μ with confidence."""
    seen = np.unique(np.concatenate([absent, present]))
    thresholds = np.append((seen[:-1] + seen[1:]) / 2, seen[-1])
    false_positives = len(absent) - np.searchsorted(np.sort(absent), thresholds, side="right")
    false_negatives = np.searchsorted(np.sort(present), thresholds, side="right")
    mu = gaussian_mu(
        rate_limit(false_positives, len(absent), _RISK_IN_PRACTICE),
        rate_limit(false_negatives, len(present), _RISK_IN_PRACTICE),
    )
    return float(thresholds[np.argmax(mu)])

"""The metrics of a model that predicts a number."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mixmin.evaluation.bootstrap import Array, Estimate, Statistic, bootstrap, ratio
from mixmin.evaluation.measure import Entries, HeldOut, Publish, Scored
from mixmin.evaluation.published import from_moments, prediction_interval
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.metrics import noisy_errors

_MARGINS = np.geomspace(0.05, 5, 21)
"""Those that a prediction interval may have, in the labels' deviations."""


@dataclass(frozen=True)
class Errors:
    """Judges outputs that are one number each. A record whose label is NaN does not count."""

    scale: Callable[[], float]
    """A public value near the labels' standard deviation. Released errors are cut off at 3.5 times it."""
    headline = "rmse"
    higher_is_better = False

    def assess(self, scored: Scored, held_out: HeldOut, resamples: int) -> tuple[Entries, Estimate]:
        found = bootstrap(_errors(scored), scored.num_units, resamples)
        metrics = {name: estimate[0].as_json() for name, estimate in found.items()}
        return {name: metrics[name]["value"] for name in ("rmse", "r2")} | {"metrics": metrics}, found["rmse"]

    def calibration(self, scored: Scored) -> dict[str, Entries]:
        return {}

    def parts(self, scored: Scored) -> Callable[[Array], Array]:
        statistic = _errors(scored)
        return lambda counts: statistic(counts)["rmse"]

    def part_names(self) -> tuple[str, ...]:
        return ()

    def evidence(self, scored: Scored) -> Array:
        return np.array([len(np.unique(scored.owners[~np.isnan(scored.labels[:, 0])]))])

    def probe(self, training: Callable[[], tuple[Array, Array]]) -> None:
        return None

    def publisher(self, public_outputs: Array, expected_units: float | None) -> Publish:
        scale = self.scale()

        def publish(scored: Scored, mechanism: GaussianMechanism, key: SecretKey) -> Entries:
            errors = np.abs(scored.outputs - scored.labels)[:, 0] / scale
            moments, histogram = noisy_errors(errors, scored.owners, _MARGINS, mechanism, key)
            return from_moments(moments, "rmse", lambda mean: scale * np.sqrt(mean)) | prediction_interval(
                histogram, scale * _MARGINS
            )

        return publish


def _errors(scored: Scored) -> Statistic:
    known = ~np.isnan(scored.labels[:, 0])
    labels, errors = scored.labels[known, 0], (scored.outputs - scored.labels)[known, 0]
    centred = labels - labels.sum() / max(len(labels), 1)
    terms = (np.ones_like(labels), errors**2, np.abs(errors), centred, centred**2)
    sums = np.array([np.bincount(scored.owners[known], term, scored.num_units) for term in terms])

    def statistic(counts: Array) -> dict[str, Array]:
        totals = sums @ counts
        squared, absolute, mean, second = ratio(totals[1:], totals[0])[:, None]
        return {"rmse": np.sqrt(squared), "mae": absolute, "r2": 1 - ratio(squared, second - mean**2)}

    return statistic

"""Metrics, error bars and thresholds from noisy sums. Nothing here sees a record, so all of it is covered."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mixmin.evaluation.bootstrap import Array, Z, number, ratio, with_interval
from mixmin.privacy.metrics import MAX_LOSS, Noisy

_UNDEFINED = with_interval(math.nan, math.nan, math.nan)
# A total must stand this many standard deviations of its noise above 0 before anything is divided by it.
_CLEAR_OF_NOISE = 3.0
_AIM = 0.9


def public_edges(public_scores: Array, expected_units: float | None) -> Array:
    """[classes, bins - 1], at quantiles of public records' scores.

    Each bin adds noise, so few units get few bins. They narrow towards the ends, where rare classes lie.
    """
    num_bins = 12 if expected_units is None else int(np.clip(math.sqrt(expected_units) / 2.5, 8, 32))
    levels = (1 - np.cos(np.pi * np.arange(1, num_bins) / num_bins)) / 2
    return np.asarray(np.quantile(np.nan_to_num(public_scores), levels, axis=0).T)


def from_histograms(
    noisy: Noisy, edges: Array, classes: Sequence[str], sensitivity: float = _AIM
) -> dict[str, Any]:
    deviations = noisy.deviation[:, 0]
    entries, aurocs = {}, []
    for name, histograms, own_edges in zip(classes, noisy.values, edges, strict=True):
        clear = (histograms.sum(axis=1) > _CLEAR_OF_NOISE * deviations * math.sqrt(len(own_edges) + 1)).all()
        own = [_auroc(histograms, deviations)] if clear else []
        aurocs += own
        entries[name] = {
            "metrics": {"auroc": _macro(own)},
            "thresholds": _operating_points(histograms, deviations, own_edges, sensitivity) if clear else {},
            "edges": own_edges.tolist(),
            "noisy_negatives": histograms[0].round(2).tolist(),
            "noisy_positives": histograms[1].round(2).tolist(),
        }
    return _overall("macro_auroc", "auroc", _macro(aurocs) if len(aurocs) == len(classes) else _UNDEFINED) | {
        "noise": dict(zip(("negatives", "positives"), deviations.tolist(), strict=True)),
        "classes": entries,
    }


def from_moments(noisy: Noisy, metric: str, of_mean_loss: Callable[[Array], Array]) -> dict[str, Any]:
    (count, first, second), deviation = noisy.values, noisy.deviation
    found = _UNDEFINED
    if count > _CLEAR_OF_NOISE * deviation[0]:
        mean = first / count
        spread = np.clip((second / count + 1) / 2 - mean**2, 0, 1)
        error = Z * math.sqrt(deviation[1] ** 2 + (mean * deviation[0]) ** 2 + count * spread) / count
        found = with_interval(
            *of_mean_loss(MAX_LOSS * (np.clip(mean + np.array([0, -error, error]), -1, 1) + 1) / 2)
        )
    return _overall(metric, f"unit_{metric}", found) | {
        "noisy_moments": noisy.values.round(2).tolist(),
        "noise": deviation.tolist(),
    }


def _overall(key: str, metric: str, found: dict[str, float | None]) -> dict[str, Any]:
    interval = None if found["value"] is None else [found["low"], found["high"]]
    return {key: found["value"], f"{key}_interval": interval, "metrics": {metric: found}}


def _auroc(histograms: Array, deviations: Array) -> tuple[float, float, float]:
    """A value and its limits, which noise may push outside [0, 1].

    The interval holds each AUROC that noise and sampling could explain, as Fieller's does for a ratio.
    """
    negatives, positives = histograms
    below = np.cumsum(negatives) - negatives / 2
    above = positives.sum() - np.cumsum(positives) + positives / 2
    value = float(positives @ below / (positives.sum() * negatives.sum()))

    candidates = np.linspace(-1, 2, 6001)[:, None]
    by_positive, by_negative = below - candidates * negatives.sum(), above - candidates * positives.sum()
    plausible = np.maximum(histograms, 0)
    variance = by_positive**2 @ (plausible[1] + deviations[1] ** 2)
    variance += by_negative**2 @ (plausible[0] + deviations[0] ** 2)
    kept = candidates[(by_positive @ positives) ** 2 <= Z**2 * variance]
    # Pairs that share a bin count as ties. That hides little in narrow bins, and everything in a single one.
    shares = plausible / plausible.sum(axis=1, keepdims=True)
    ties = float(shares[0] @ shares[1])
    hidden = ties * max(ties, 0.1) / 2
    return value, kept.min(initial=value) - hidden, kept.max(initial=value) + hidden


def _macro(aurocs: Sequence[tuple[float, float, float]]) -> dict[str, float | None]:
    """Cut to [0, 1] only after averaging: near 1, the noise that lowers some classes must be free to raise
    others."""
    if not aurocs:
        return _UNDEFINED
    value, low, high = np.transpose(aurocs)
    mean, down, up = value.mean(), np.linalg.norm(value - low), np.linalg.norm(high - value)
    return with_interval(*np.clip([mean, mean - down / len(aurocs), mean + up / len(aurocs)], 0, 1))


def _operating_points(
    histograms: Array, deviations: Array, edges: Array, aim: float
) -> dict[str, dict[str, Any]]:
    """A score at or above the threshold is a yes. One that the noisy sums cannot vouch for is left out."""
    shares = np.cumsum(histograms, axis=1)[:, :-1] / histograms.sum(axis=1, keepdims=True)
    rising = (
        np.maximum.accumulate(shares, axis=1) + np.minimum.accumulate(shares[:, ::-1], axis=1)[:, ::-1]
    ) / 2
    specificity, missed = np.clip(rising, 0, 1)
    chosen = {
        "balanced": int(np.argmax(specificity - missed)),
        "sensitive": bins_to_spare(histograms[1], deviations[1], aim) - 1,
        "specific": len(edges) - bins_to_spare(histograms[0, ::-1], deviations[0], _AIM),
    }
    negatives, positives = histograms.sum(axis=1)
    caught, alarmed = positives * (1 - missed), negatives * (1 - specificity)
    ppv, npv = (
        ratio(caught, caught + alarmed),
        ratio(negatives - alarmed, negatives + positives - caught - alarmed),
    )
    return {
        name: {
            "threshold": float(edges[edge]),
            "sensitivity": _share(1 - missed[edge], len(edges) - edge, histograms[1], deviations[1]),
            "specificity": _share(specificity[edge], edge + 1, histograms[0], deviations[0]),
            "ppv": number(ppv[edge]),
            "npv": number(npv[edge]),
        }
        for name, edge in chosen.items()
        if 0 <= edge < len(edges)
    }


def bins_to_spare(histogram: Array, deviation: float, aim: float) -> int:
    """How many of the first bins can go, with the rest still holding the share `aim` of the population.

    It is wrong at most 2.5% of the time, as the lower end of a 95% interval is: the bins are tested in their
    order, up to the first that fails.
    """
    count, total = np.arange(1, len(histogram)), max(float(histogram.sum()), 0.0)
    noise = deviation**2 * (count * aim**2 + (len(histogram) - count) * (1 - aim) ** 2)
    # A half corrects for whole counts.
    excess = np.cumsum(histogram)[:-1] + 0.5 - (1 - aim) * histogram.sum()
    return int(np.cumprod(excess + Z * np.sqrt(noise + total * aim * (1 - aim)) <= 0).sum())


def prediction_interval(noisy: Noisy, margins: Array) -> dict[str, Any]:
    """From the histogram of absolute errors. It is None if the test units are too few to vouch for one."""
    spared = bins_to_spare(noisy.values[::-1], float(noisy.deviation[0]), _AIM)
    interval = {"coverage": _AIM, "margin": float(margins[-spared])} if spared else None
    return {
        "prediction_interval": interval,
        "margins": margins.tolist(),
        "noisy_errors": noisy.values.round(2).tolist(),
    }


def _share(share: float, num_bins: int, histogram: Array, deviation: float) -> dict[str, float | None]:
    """The share of a noisy histogram in `num_bins` of its bins, with the error of noise and sampling."""
    total = histogram.sum()
    noise = deviation**2 * (num_bins * (1 - share) ** 2 + (len(histogram) - num_bins) * share**2)
    error = Z * math.sqrt(noise + total * share * (1 - share)) / total
    return with_interval(share, max(0, share - error), min(1, share + error))

"""What finetuning did to the features, by the three measures of DP-RGMI."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mixmin.evaluation.bootstrap import Array, Estimate, bootstrap, number, ratio, tally, with_interval
from mixmin.evaluation.measure import Entries, Measure, Scored

# Rules of thumb for the sentence. The published gaps under DP are 0.034 to 0.080.
_LARGE_GAP, _FAR, _COLLAPSED = 0.01, 1.0, 0.75


def feature_change(before: Array, after: Array, owners: Array, resamples: int) -> Entries:
    """Displacement and effective dimension, from the same records' [records, features] at two times."""
    distinct, owners = np.unique(owners, return_inverse=True)
    before, after = before.astype(np.float64), after.astype(np.float64)
    moved = np.bincount(owners, np.square(after - before).sum(axis=1))
    sizes = np.bincount(owners)
    start, end = _effective_dimension(before, owners), _effective_dimension(after, owners)
    found = bootstrap(
        lambda counts: {
            "moved": ratio(moved @ counts, sizes @ counts),
            "start": start(counts),
            "end": end(counts),
        },
        len(distinct),
        resamples,
    )
    return {
        "displacement": found["moved"].as_json(),
        "spread_at_start": number(before.var(axis=0).sum()),
        "effective_dimension": _reflected(found["end"]),
        "effective_dimension_at_start": _reflected(found["start"]),
        "num_features": after.shape[1],
        "num_records": len(owners),
    }


def utilisation(measure: Measure, scored: Scored, probed: Array, resamples: int) -> Entries:
    """How much better than the model's own head a plain linear probe does on the same features."""
    model, probe = measure.parts(scored), measure.parts(replace(scored, outputs=probed))
    found = bootstrap(
        lambda counts: {"model": model(counts), "probe": probe(counts)}, scored.num_units, resamples
    )
    return {
        "probe_auroc": found["probe"].macro().as_json(),
        "utilisation_gap": (found["probe"] - found["model"]).macro().as_json(),
    }


def suggestion(geometry: Entries, *, has_body: bool = True) -> str:
    if not has_body:
        return _of_a_linear_model(geometry.get("utilisation_gap"))
    moved, spread = geometry["displacement"]["value"], geometry["spread_at_start"]
    start, end = (geometry[key]["value"] for key in ("effective_dimension_at_start", "effective_dimension"))
    if moved == 0:
        sentences = ["Only the head was trained, so the features are as pretraining left them."]
    elif moved is None or moved > _FAR * (spread or 0):
        sentences = [
            "The features moved farther than records differ from one another, so the model has left its "
            "start and may transfer badly: try a smaller step size, or train the head alone."
        ]
    else:
        sentences = ["The features stayed near their start."]
    if start is not None and (end or 0) < _COLLAPSED * start:
        sentences.append("They vary in fewer directions than before: revisit the pretraining, or ε.")
    gap = geometry.get("utilisation_gap")
    if gap and gap["value"] is not None:
        if gap["low"] > 0 and gap["value"] >= _LARGE_GAP:
            sentences.append(
                "A head fitted without privacy does clearly better, so the features hold more than the model "
                "uses: "
                + ("try more steps, more units or a larger ε." if moved == 0 else "try finetune.refit_share.")
            )
        elif gap["value"] >= _LARGE_GAP:
            sentences.append(
                "A head fitted without privacy does better, but by no more than chance explains."
            )
        else:
            sentences.append(
                "A head fitted without privacy does no better to speak of, so look for gains in the "
                "features: a start nearer to this kind of data."
            )
    return " ".join(sentences)


def _of_a_linear_model(gap: Mapping[str, Any] | None) -> str:
    if not gap or gap["value"] is None:
        return ""
    if gap["low"] > 0 and gap["value"] >= _LARGE_GAP:
        return "The same model without privacy does clearly better: try more units, or a larger ε."
    return "Without privacy the same model does no better to speak of, so look for gains in the inputs."


def _effective_dimension(features: Array, owners: Array) -> Callable[[Array], Array]:
    """(Σλ)² / Σλ² is tr(C)² / tr(C²), and inner products give both traces with no eigenvalues to find."""
    centred = features - features.mean(axis=0)
    by_unit = tally(owners, np.arange(len(owners)), (owners.max() + 1, len(owners)))
    products = centred @ centred.T
    sizes, norms = by_unit.sum(axis=1), by_unit @ products.diagonal()
    squares, with_units = by_unit @ (by_unit @ np.square(products)).T, (by_unit @ products).T

    def statistic(counts: Array) -> Array:
        shares = counts.astype(np.float64) / (sizes @ counts)
        by_record, along_mean = shares[owners], with_units @ shares
        mean_norm = (by_record * along_mean).sum(axis=0)
        trace = norms @ shares - mean_norm
        trace_of_square = (
            (shares * (squares @ shares)).sum(axis=0)
            - 2 * (by_record * along_mean**2).sum(axis=0)
            + mean_norm**2
        )
        return ratio(trace**2, trace_of_square)

    return statistic


def _reflected(estimate: Estimate) -> dict[str, float | None]:
    """A sample shows fewer dimensions than there are, and a resample fewer again.

    So the interval is the resamples' mirror image, on the scale of 1 / dimension, where both lose the same.
    """
    with np.errstate(divide="ignore"):
        high, low = 1 / np.maximum(0, 2 / estimate.value - 1 / np.array(estimate.interval()))
    return with_interval(estimate.value, np.minimum(low, estimate.value), np.maximum(high, estimate.value))

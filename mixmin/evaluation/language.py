"""Perplexity."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from mixmin.errors import InputError
from mixmin.evaluation.bootstrap import RESAMPLES, Array, Estimate, Statistic, bootstrap, owners_of, ratio
from mixmin.evaluation.measure import Entries, HeldOut, Publish, Scored
from mixmin.evaluation.published import from_moments
from mixmin.privacy.metrics import noisy_loss_moments


class LanguageModelling:
    """Judges outputs that are each text's summed loss in nats and its number of tokens."""

    headline = "perplexity"
    higher_is_better = False

    def assess(self, scored: Scored, held_out: HeldOut, resamples: int) -> tuple[Entries, Estimate]:
        statistic = _perplexities(scored.outputs, scored.owners, scored.num_units)
        found = bootstrap(statistic, scored.num_units, resamples)
        metrics = {name: estimate[0].as_json() for name, estimate in found.items()}
        entries = {
            "perplexity": metrics["perplexity"]["value"],
            "num_tokens": int(scored.outputs[:, 1].sum()),
            "metrics": metrics,
        }
        return entries, found["perplexity"]

    def calibration(self, scored: Scored) -> dict[str, Entries]:
        return {}

    def parts(self, scored: Scored) -> Callable[[Array], Array]:
        statistic = _perplexities(scored.outputs, scored.owners, scored.num_units)
        return lambda counts: statistic(counts)["perplexity"]

    def part_names(self) -> tuple[str, ...]:
        return ()

    def evidence(self, scored: Scored) -> Array:
        return np.array([len(np.unique(scored.owners[scored.outputs[:, 1] > 0]))])

    def probe(self, training: Callable[[], tuple[Array, Array]]) -> None:
        return None

    def publisher(self, public_outputs: Array, expected_units: float | None) -> Publish:
        return lambda scored, mechanism, key: from_moments(
            noisy_loss_moments(scored.outputs[:, 0], scored.outputs[:, 1], scored.owners, mechanism, key),
            "perplexity",
            np.exp,
        )


def bootstrap_perplexity(
    losses: ArrayLike, num_tokens: ArrayLike, units: ArrayLike | None = None, *, resamples: int = RESAMPLES
) -> Estimate:
    """The perplexity over all tokens, from each text's summed loss in nats, resampling the texts' `units`."""
    if np.ndim(losses) != 1 or np.shape(losses) != np.shape(num_tokens) or not np.size(losses):
        raise InputError("losses and num_tokens must both have one entry for each text")
    outputs = np.column_stack([losses, num_tokens])
    owners, num_units = owners_of(units, len(outputs))
    return bootstrap(_perplexities(outputs, owners, num_units), num_units, resamples)["perplexity"][0]


def _perplexities(outputs: Array, owners: Array, num_units: int) -> Statistic:
    """Over all tokens, where those who write most count most, and with each unit counting the same."""
    losses, tokens = (np.bincount(owners, column, num_units) for column in outputs.T)
    sums = np.array([losses, tokens, losses / np.maximum(tokens, 1), tokens > 0])

    def statistic(counts: Array) -> dict[str, Array]:
        totals = sums @ counts
        values = np.exp(ratio(totals[::2], totals[1::2]))
        return {"perplexity": values[:1], "unit_perplexity": values[1:]}

    return statistic

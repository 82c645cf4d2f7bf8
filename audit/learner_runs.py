"""One run of the shipped weight learner, and what an attacker who sees each step makes of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from audit.bounds import Array
from audit.setting import Setting, made_up_records
from mixmin.data.records import Records
from mixmin.learn_weights import planned_learner
from mixmin.mixture import Likelihood, descend, learner
from mixmin.mixture.positives import Reference
from mixmin.mixture.scores import Scores, unit_means
from mixmin.privacy.plan import LEARN_WEIGHTS

# e⁻⁶⁰ is nothing beside the least weight that a source can have.
UNEXPLAINED = -60.0


@dataclass(frozen=True)
class Cast:
    """The units of a game: the background first, and then the canaries."""

    ids: list[str]
    log_likelihoods: list[Array]
    """For each unit, [records, outputs, sources]."""
    num_canaries: int
    prior: Array
    likelihood: Likelihood
    num_omitted: int = 0
    """Units that were left out of the background to save time. A noisy count still counts them."""
    reference: Reference | None = None
    """With one, each unit has its statistics in place of log-likelihoods."""

    def presence(self, included: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Which units are there, when these canaries are."""
        return np.concatenate([np.ones(len(self.ids) - self.num_canaries, dtype=np.bool_), included])

    def records(self, included: NDArray[np.bool_]) -> Records[Array]:
        return self._records.select(self.presence(included)[self._owners])

    @cached_property
    def scores(self) -> Scores | Array:
        """Of all units, there or not, as the attacker knows them."""
        if self.reference:
            return unit_means(self._records.store, self._owners)
        return Scores.read(self._records.store, self._owners, offered=self.prior > 0)

    @cached_property
    def _owners(self) -> NDArray[np.intp]:
        return np.repeat(np.arange(len(self.ids)), [len(unit) for unit in self.log_likelihoods])

    @cached_property
    def _records(self) -> Records[Array]:
        return made_up_records(
            np.concatenate(self.log_likelihoods), [self.ids[unit] for unit in self._owners]
        )


@dataclass(frozen=True)
class LearnerRun:
    settings: dict[str, Any]
    noisy_sums: list[Array]
    weights: Array

    def contributions(self, cast: Cast) -> Iterator[Array]:
        """At each step, [outputs, units, sources]: what each unit would have added, were it there."""
        rule = learner.step_rule(**self.settings)
        for step, noisy in enumerate(self.noisy_sums):
            yield learner.clipped_contributions(cast.scores, rule)
            rule.update(step, noisy / self.settings["num_units"])

    def step_features(self, cast: Cast, summed: NDArray[np.bool_]) -> Array:
        """[canaries, 2], for an attacker who knows of every unit but the canary whether it was `summed`.

        The first is the log-likelihood ratio, which no attack beats if the mechanism is right. The second
        looks only at how the steps differ, so noise that is the same in each of them drops out of it.
        """
        first, shares = len(cast.ids) - cast.num_canaries, summed.astype(np.float64)
        along, size = np.zeros((2, cast.num_canaries))
        total_noise, total_own = np.zeros_like(self.noisy_sums[0]), np.zeros(())
        for noisy, added in zip(self.noisy_sums, self.contributions(cast), strict=True):
            noise, own = noisy - shares @ added, added[:, first:]
            along += np.einsum("tuk,tk->u", own, noise)
            size += np.einsum("tuk,tuk->u", own, own)
            total_noise, total_own = total_noise + noise, total_own + own
        mean_own = total_own / len(self.noisy_sums)
        varying_along = along - np.einsum("tuk,tk->u", mean_own, total_noise)
        varying_size = size - np.einsum("tuk,tuk->u", mean_own, total_own)
        # A canary's own part goes back into what was taken for noise, so its own coin is not used.
        signal = shares[first:] - 0.5
        varying = varying_along + signal * varying_size
        # Where a canary's part hardly varies, all that is left is rounding, and that does depend on its coin.
        varying = np.divide(varying, varying_size, out=np.zeros_like(size), where=varying_size > 1e-6 * size)
        return np.stack([along + signal * size, varying.clip(-1, 1)], axis=1)


def run_learner(
    setting: Setting, cast: Cast, included: NDArray[np.bool_], *labels: str | int, noisy: bool
) -> LearnerRun:
    """As `learn_weights` does it, from the split on, with these canaries and the key that `labels` name."""
    records = setting.run.read_by(LEARN_WEIGHTS, cast.records(included))
    (units, owners), budget = records.units(), setting.budget(LEARN_WEIGHTS, *labels, noisy=noisy)
    settings = planned_learner(
        setting.run.config, cast.likelihood, cast.reference, cast.prior, budget, len(units) + cast.num_omitted
    )
    if not noisy:
        settings["mechanism"] = replace(settings["mechanism"], noise_multiplier=0.0)
    sums: list[Array] = []
    weights = descend(
        records.store[records.rows],
        owners,
        key=budget.key(LEARN_WEIGHTS),
        observer=lambda _, noisy_sum: sums.append(noisy_sum),
        **settings,
    )
    return LearnerRun(settings, sums, weights)

"""Will learning the mixture help? A forecast from the public sources and `num_units`, and nothing private.

Progress is the share of the way, in the learner's loss, from the prior to the best mixture. It falls with
the noise level 1 / (μ · units) along much the same curve on very different data, and the constants here are
that curve's. `python -m experiments advice` holds the forecast and the recommendation against measurements.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from mixmin.config.schema import Config
from mixmin.data.sources import Sources
from mixmin.mixture.scores import Likelihood
from mixmin.privacy.accounting import budget_mu
from mixmin.privacy.plan import Composition

SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)

# Progress is 1 / (1 + (noise level × weights^growth / halfway)^steepness), for (halfway, growth, steepness).
_CURVES: dict[Likelihood, tuple[float, float, float]] = {
    "label": (0.045, 0.125, 2),
    "sequence": (0.7, 0.5, 1.2),
}
# A prior that knows the answer roughly leaves only small gradients, which take that much less noise to see.
_SIGNAL_WITH_PRIOR = 0.1
# What finetuning loses for each e-fold of noise, as a share of all that the best mixture gains.
_COST_OF_NOISE = 0.5
# Parallel composition scores fewer records, and its weights serve any finetuning, so it wins a near tie.
_NEAR_TIE = 0.02
_WORTHWHILE_PROGRESS = 0.5


@dataclass(frozen=True)
class BudgetSplit:
    """One way to divide a run between learning the weights and finetuning, and what to expect of it."""

    composition: Composition
    share: float
    """As `split.weights`."""
    progress: float
    finetuning_noise: float
    """As a multiple of the noise in a run whose mixture is not learned."""

    @property
    def net_gain(self) -> float:
        return self.progress - _COST_OF_NOISE * math.log(self.finetuning_noise)


@dataclass(frozen=True)
class Advice:
    best: BudgetSplit
    configured: BudgetSplit | None
    """None if the config's mixture is not learned."""

    @property
    def is_learnable(self) -> bool:
        return self.best.progress >= _WORTHWHILE_PROGRESS


def expected_progress(
    noise_level: float, num_weights: int, likelihood: Likelihood, *, informed: bool
) -> float:
    """For a learner with this noise level, from a uniform prior or from an `informed` one."""
    halfway, growth, steepness = _CURVES[likelihood]
    halfway *= (_SIGNAL_WITH_PRIOR if informed else 1) / math.pow(num_weights, growth)
    return 1 / (1 + math.pow(noise_level / halfway, steepness))


def advise(config: Config, sources: Sources, likelihood: Likelihood, num_units: int) -> Advice:
    mu = budget_mu(config.privacy.epsilon, config.privacy.delta)
    training = 1 - config.split.validation - config.test_share
    informed = _is_informed(config, sources)

    def divide(composition: Composition, share: float) -> BudgetSplit:
        # A share of the units buys that share of the signal-to-noise ratio, and a share of μ² its root.
        parts = (share / training, 1 - share / training)
        learning, finetuning = parts if composition == "parallel" else (share**0.5, (1 - share) ** 0.5)
        noise_level = 1 / (mu * num_units * training * learning)
        progress = expected_progress(noise_level, int(sources.offered.sum()), likelihood, informed=informed)
        return BudgetSplit(composition, share, progress, 1 / finetuning)

    options = [divide("sequential", share) for share in SHARES]
    options += [divide("parallel", share) for share in SHARES if share < training - 1e-9]
    best = max(options, key=lambda one: one.net_gain + _NEAR_TIE * (one.composition == "parallel"))
    learned = config.mixture.method == "learned"
    return Advice(best, divide(config.privacy.composition, config.split.weights) if learned else None)


def advice_in_words(config: Config, sources: Sources, likelihood: Likelihood) -> list[str]:
    epsilon, num_units = config.privacy.epsilon, config.private.num_units
    if sources.offered.sum(axis=1).max() == 1:
        return [
            "No output has more than one source, so there is nothing to learn: use --mixture.method uniform."
        ]
    if num_units is None:
        return [
            "To tell whether the weights can be learned, this needs private.num_units, a rough public count."
        ]
    advice, informed = advise(config, sources, likelihood, num_units), _is_informed(config, sources)
    setting = f"At ε = {epsilon:g} with about {num_units:,} units"
    if advice.is_learnable:
        best = advice.best
        lines = [
            f"{setting}, the weights can be learned.",
            f"Recommended: --privacy.composition {best.composition} --split.weights {best.share:g} "
            f"({_effect(best)}).",
        ]
    else:
        method, better = ("fixed", " better than the prior has them") if informed else ("uniform", "")
        if informed and config.mixture.prior == "by_name":
            method += " --mixture.prior by_name"
        lines = [
            f"{setting}, the weights are unlikely to be learned{better}.",
            f"Recommended: --mixture.method {method}, which leaves all units and all of ε to finetuning.",
        ]
    if (configured := advice.configured) and not (advice.is_learnable and configured == advice.best):
        lines.append(f"This config: {configured.composition}, {configured.share:g} ({_effect(configured)}).")
    if not informed and _by_name_is_informative(sources):
        lines.append(
            "Some sources have the names of your classes: --mixture.prior by_name uses that at no cost."
        )
    return lines


def _is_informed(config: Config, sources: Sources) -> bool:
    prior = config.mixture.prior
    return _by_name_is_informative(sources) if prior == "by_name" else prior != "uniform"


def _by_name_is_informative(sources: Sources) -> bool:
    """Whether the by_name prior differs from the uniform one for most outputs."""
    count = sources.namesakes.sum(axis=1)
    return bool(((count > 0) & (count < sources.offered.sum(axis=1))).mean() >= 0.5)


def _effect(split: BudgetSplit) -> str:
    return (
        f"roughly {round(split.progress, 1):.0%} of the way to the best mixture, "
        f"for {split.finetuning_noise - 1:.0%} more noise in finetuning"
    )

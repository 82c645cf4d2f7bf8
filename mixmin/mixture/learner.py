"""The private learner: full-batch DP-SGD on the simplex. All that touches private data is in this file."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import chain
from typing import Literal, Protocol, cast, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mixmin.errors import InputError
from mixmin.mixture.label_rule import LabelRule
from mixmin.mixture.positives import Reference
from mixmin.mixture.posterior_rule import PosteriorRule
from mixmin.mixture.published_rule import PublishedRule
from mixmin.mixture.scores import (
    Array,
    LazyScores,
    Likelihood,
    Scores,
    blocks_of_units,
    require_likelihood,
    unit_means,
)
from mixmin.mixture.sequence_rule import SequenceRule
from mixmin.mixture.simplex import normalise
from mixmin.mixture.token_rule import TokenRule
from mixmin.privacy.accounting import full_batch
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.mechanism import GaussianMechanism, Observer

Rule = Literal["adaptive", "published", "tokens"]
"""How to step: with settings that follow from the noise level, by the published recipe, or once on tokens."""

CLIP_NORM = 1.0
"""The most that a unit adds to a step's sum. A rule clips harder or softer by choosing its `scale`."""

# The rules' settings are powers of the noise level. Without noise they get one too small to matter.
_MIN_NOISE = 1e-12
_STEPS_WITHOUT_NOISE = 400
_NUMBERS_AT_ONCE, _BLOCKS_HELD = 2**21, 16


class StepRule(Protocol):
    """Turns noisy sums into weights. It is given nothing private, so no rule can break the guarantee."""

    weights: Array
    """[outputs, k]: where the next step is taken; above 0 for each source on offer."""
    scale: Array
    """[outputs, k]: what a unit's gradient is multiplied by before it is clipped."""
    centre: float
    """What is subtracted from each likelihood ratio."""

    def __init__(self, prior: Array, noise_level: float, steps: int) -> None: ...

    @staticmethod
    def num_steps(noise_level: float, num_outputs: int, num_sources: int) -> int: ...

    def update(self, step: int, noisy_mean: Array) -> None: ...

    def result(self) -> Array: ...


def plan_learner(
    mu: float,
    *,
    num_units: float,
    num_outputs: int,
    num_sources: int,
    likelihood: Likelihood,
    rule: Rule = "adaptive",
    reference: Reference | None = None,
) -> GaussianMechanism:
    """The full-batch mechanism that spends exactly `mu` of Gaussian DP, chosen from public values alone."""
    kind = _checked_rule(likelihood, rule, num_units)
    if not (mu > 0 and num_outputs >= 1 and num_sources >= 1):
        raise InputError("mu must be above 0, and there must be an output and a source")
    if reference is not None:
        return full_batch(mu, 1)
    if mu == math.inf and rule == "adaptive":
        return full_batch(mu, _STEPS_WITHOUT_NOISE)
    return full_batch(mu, kind.num_steps(1 / (mu * num_units), num_outputs, num_sources))


def descend(
    log_likelihoods: ArrayLike | LazyScores,
    units: ArrayLike,
    *,
    mechanism: GaussianMechanism,
    key: SecretKey,
    num_units: float,
    prior: ArrayLike,
    likelihood: Likelihood,
    rule: Rule = "adaptive",
    reference: Reference | None = None,
    observer: Observer | None = None,
) -> Array:
    """Learn [outputs, k] weights from [records, outputs, k] log-likelihoods.

    Guarantee: that of `mechanism`, for adding or removing all records of one unit, whatever they hold. It
    covers the result and all that `observer` sees, provided that the other arguments are public and that
    `key` is secret and used once.

    Args:
        units: an integer for each record.
        num_units: the expected number of units. It sets step sizes only, and may be wrong by a factor of 2.
        prior: [outputs, k] weights to start from. A source with a weight of 0 is not on offer, and keeps it.
        rule: the one that `mechanism` was planned for.
        reference: with one, `log_likelihoods` holds its `statistics`, and the result is a posterior mean.
        observer: gets each step's noisy sum, to which a unit adds a norm of at most 1.
    """
    state = step_rule(
        mechanism, num_units=num_units, prior=prior, likelihood=likelihood, rule=rule, reference=reference
    )
    blocks = _streamed(log_likelihoods, np.asarray(units), state, held=_BLOCKS_HELD * (mechanism.steps > 1))
    for step in range(mechanism.steps):
        total = reduce(np.add, (np.einsum("tuk->tk", clipped_contributions(one, state)) for one in blocks()))
        noisy = mechanism.add_noise(total, CLIP_NORM, key, step)
        state.update(step, noisy / num_units)
        if observer is not None:
            observer(step, noisy)
    return state.result()


def _streamed(
    values: ArrayLike | LazyScores, units: NDArray[np.int64], rule: StepRule | PosteriorRule, held: int
) -> Callable[[], Iterator[Scores | Array]]:
    """Blocks of whole units. The first few are held, and the others are read again at each step."""
    table = values if isinstance(values, LazyScores) else np.asarray(values)
    if table[:1].ndim != 3 or units.shape != (len(table),):
        raise InputError(
            "expected log-likelihoods of shape [records, outputs, k] and one unit for each record"
        )
    blocks = blocks_of_units(units, max(1, _NUMBERS_AT_ONCE // max(table[:1].size, 1)))

    def read(rows: NDArray[np.intp]) -> Scores | Array:
        return read_scores(table[rows], units[rows], rule)

    first = list(map(read, blocks[:held]))
    return lambda: chain(first, map(read, blocks[held:]))


def read_scores(values: ArrayLike, units: ArrayLike, rule: StepRule | PosteriorRule) -> Scores | Array:
    if isinstance(rule, PosteriorRule):
        return unit_means(values, units)
    return Scores.read(values, units, offered=rule.weights > 0)


def clipped_contributions(scores: Scores | Array, rule: StepRule | PosteriorRule) -> Array:
    """[rows, units, columns]: what each unit adds to the sum at the rule's present weights.

    Guarantee: a unit's matrix has a norm of at most `CLIP_NORM`, and depends on no other unit.
    """
    added = _gradients(scores, cast(StepRule, rule)) if isinstance(scores, Scores) else scores.copy()
    norms = np.sqrt(np.einsum("tuk,tuk->u", added, added))
    added *= (CLIP_NORM / np.maximum(norms, CLIP_NORM))[:, None]
    return added


def _gradients(scores: Scores, rule: StepRule) -> Array:
    # The best source on offer has a relative likelihood of 1 and a weight above 0, so this is never 0.
    mixed = scores.relative @ rule.weights[..., None]
    ratios = scores.relative * (scores.shares / mixed)
    gradients = scores.sum_by_unit(ratios)
    gradients -= rule.centre * scores.sum_by_unit(scores.shares)
    gradients *= rule.scale[:, None]
    return gradients


def step_rule(
    mechanism: GaussianMechanism,
    *,
    num_units: float,
    prior: ArrayLike,
    likelihood: Likelihood,
    rule: Rule = "adaptive",
    reference: Reference | None = None,
) -> StepRule | PosteriorRule:
    """The rule that `descend` starts with. An audit replays the noisy sums through it to follow a run."""
    kind = _checked_rule(likelihood, rule, num_units)
    if mechanism.sample_rate != 1:
        raise InputError("the learner reads every unit at every step, so its mechanism must be a full batch")
    if reference is not None:
        return PosteriorRule(_read_prior(prior), mechanism.noise_multiplier * CLIP_NORM, num_units, reference)
    noise_level = max(mechanism.noise_multiplier / math.sqrt(mechanism.steps) / num_units, _MIN_NOISE)
    return kind(_read_prior(prior), noise_level, mechanism.steps)


def _checked_rule(likelihood: Likelihood, rule: Rule, num_units: float) -> type[StepRule]:
    require_likelihood(likelihood)
    if not 0 < num_units < math.inf:
        raise InputError(f"num_units must be finite and above 0, not {num_units}")
    if rule not in get_args(Rule):
        raise InputError(f"rule must be 'adaptive', 'published' or 'tokens', not {rule!r}")
    if rule == "published":
        return PublishedRule
    if rule == "tokens":
        return TokenRule
    return LabelRule if likelihood == "label" else SequenceRule


def _read_prior(prior: ArrayLike) -> Array:
    weights = np.asarray(prior, dtype=np.float64)
    if weights.ndim != 2:
        raise InputError(f"prior must have shape [outputs, k], not {list(weights.shape)}")
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any(axis=1).all()):
        raise InputError("prior must be finite and at least 0, with a weight above 0 for each output")
    return normalise(weights / weights.max(axis=1, keepdims=True), weights > 0)

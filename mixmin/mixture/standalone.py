"""The learner as one call, for people who bring their own log-likelihoods."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mixmin.errors import InputError
from mixmin.mixture.inputs import as_floats, as_log_likelihoods, as_number, unit_indices_of
from mixmin.mixture.learner import descend, plan_learner
from mixmin.mixture.scores import Array, Likelihood
from mixmin.privacy.accounting import COUNT_SHARE, budget_mu, full_batch
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.mechanism import GaussianMechanism, noisy_count


@dataclass(frozen=True, eq=False)
class Mixture:
    """Learned weights, [k] or [outputs, k], with the guarantee and the mechanisms that it covers."""

    weights: Array
    epsilon: float
    delta: float
    mechanisms: tuple[GaussianMechanism, ...]


def learn_mixture(
    log_likelihoods: ArrayLike,
    *,
    epsilon: float,
    delta: float,
    units: ArrayLike | None = None,
    num_units: float | None = None,
    likelihood: Likelihood = "label",
    prior: ArrayLike | None = None,
    insecure_seed: int | None = None,
) -> Mixture:
    """Learn how to mix k public sources from how well their proxies explain private records.

    Guarantee: the result is (`epsilon`, `delta`)-DP for adding or removing all records of one unit, provided
    that the proxies, `num_units` and `prior` owe nothing to the private data. No ledger is kept here: each
    call on the same data spends its budget again.

    Args:
        log_likelihoods: [records, k] or [records, outputs, k], as a list, an array or a tensor. A row of
            equal values stands for an unknown label. All outputs together cost `epsilon`.
        epsilon: `inf` learns without noise, and without privacy.
        delta: well below one over the number of units.
        units: an id for each record, such as its patient. Left out, each record is a unit.
        num_units: a public, rough count of the units. Left out, a noisy count is taken within the budget.
        likelihood: "label" for log p(y | x), "sequence" for the log-probability of a whole text.
        prior: [k] or [outputs, k] weights to start from, by default uniform. A weight of 0 stays 0.
        insecure_seed: fixes the noise, for tests. Whoever guesses it can undo the privacy.
    """
    epsilon, delta = as_number(epsilon, "epsilon"), as_number(delta, "delta")
    try:
        mu = budget_mu(epsilon, delta)
    except ValueError as error:
        raise InputError(str(error)) from None
    values, shape = as_log_likelihoods(log_likelihoods)
    num_records, num_outputs, num_sources = values.shape
    unit_indices = unit_indices_of(units, num_records)
    start = _prior_for_each_output(prior, num_outputs, num_sources)
    if not isinstance(insecure_seed, int | np.integer | None):
        raise InputError(f"insecure_seed must be an integer or None, not {insecure_seed!r}")
    key = SecretKey.generate() if insecure_seed is None else SecretKey.insecure(insecure_seed)

    counting: tuple[GaussianMechanism, ...] = ()
    if num_units is None:
        counting = (full_batch(mu * math.sqrt(COUNT_SHARE), 1),)
        num_units = noisy_count(len(np.unique(unit_indices)), counting[0], key.derive("count"))
        mu *= math.sqrt(1 - COUNT_SHARE)
    num_units = as_number(num_units, "num_units")
    mechanism = plan_learner(
        mu, num_units=num_units, num_outputs=num_outputs, num_sources=num_sources, likelihood=likelihood
    )
    weights = descend(
        values,
        unit_indices,
        mechanism=mechanism,
        key=key.derive("weights"),
        num_units=num_units,
        prior=start,
        likelihood=likelihood,
    )
    return Mixture(weights.reshape(shape), epsilon, delta, (*counting, mechanism))


def _prior_for_each_output(prior: ArrayLike | None, num_outputs: int, num_sources: int) -> Array:
    weights = np.ones(num_sources) if prior is None else as_floats(prior, "prior")
    if weights.shape not in ((num_sources,), (num_outputs, num_sources)):
        expected = f"[{num_sources}] or [{num_outputs}, {num_sources}]"
        raise InputError(f"prior must have shape {expected}, not {list(weights.shape)}")
    return np.broadcast_to(weights, (num_outputs, num_sources))

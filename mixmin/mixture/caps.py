"""Keep pretraining from repeating a small set of records too often. Only released weights are read."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from mixmin.errors import InputError
from mixmin.mixture.scores import Array

_SLACK = 1e-9


def cap_weights(
    weights: ArrayLike, domains: ArrayLike, max_shares: ArrayLike, *, offered: ArrayLike | None = None
) -> Array:
    """The nearest weights, in Euclidean distance, under which no domain exceeds its share.

    Args:
        weights: [outputs, k], each row on the simplex. They come back unchanged if they already fit.
        domains: for each source, the index of the set of records that it belongs to.
        max_shares: for each domain, the most that its sources' summed weight may be, averaged over outputs.
        offered: [outputs, k]; where it is false, the weight stays 0.
    """
    start, domains = np.asarray(weights, dtype=np.float64), np.asarray(domains)
    limits = np.asarray(max_shares, dtype=np.float64)
    if limits.ndim != 1 or not (limits >= 0).all():
        raise InputError("max_shares must hold a number of at least 0 for each domain")
    if start.ndim != 2 or domains.shape != start.shape[1:] or not np.isin(domains, range(len(limits))).all():
        raise InputError("weights must be [outputs, k], and domains an index into max_shares for each source")
    members = np.eye(len(limits))[domains.astype(np.intp)]
    if (start.mean(axis=0) @ members <= limits + _SLACK).all():
        return start
    if limits.sum() < 1 - _SLACK:
        raise InputError(f"max_shares add up to {limits.sum():.3g}, so no mixture fits them; they need 1")
    allowed = np.broadcast_to(True if offered is None else offered, start.shape).astype(np.float64)
    return _project(start, members, np.minimum(limits, 1), allowed)


def _project(start: Array, members: Array, limits: Array, allowed: Array) -> Array:
    import cvxpy as cp

    capped = cp.Variable(start.shape, nonneg=True)
    shares = cp.sum(capped, axis=0) @ members / len(start)
    constraints = [cp.sum(capped, axis=1) == 1, capped <= allowed, shares <= limits]
    cp.Problem(cp.Minimize(cp.sum_squares(capped - start)), constraints).solve(solver=cp.CLARABEL)
    if capped.value is None:
        raise InputError("no mixture of the sources on offer fits max_shares")
    # The solver stops just inside its bounds; what it leaves there is a weight of 0.
    solution: Array = np.where(capped.value > 1e-7, capped.value, 0) * allowed
    solution /= solution.sum(axis=1, keepdims=True)
    return solution

"""Weights that need no private data: the learner's starting point, and the mixtures that are not learned."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mixmin.config.sections import Mixture
from mixmin.data.sources import Sources, Weights
from mixmin.errors import InputError, suggest

# The learner cannot leave a weight of exactly 0, so a prior keeps a little on every source.
_UNIFORM_SHARE_OF_PRIOR = 0.1


def starting_weights(mixture: Mixture, sources: Sources) -> Weights:
    """The mixture's weights, or under `learned` the point that the learner starts from."""
    uniform = _normalised(sources.offered)
    if mixture.method == "natural":
        return _normalised(sources.offered * sources.domain_sizes[sources.domains])
    if mixture.method == "uniform" or mixture.prior == "uniform":
        return uniform
    if mixture.prior == "by_name" and sources.prior is not None:
        prior = sources.prior
    elif mixture.prior == "by_name" and sources.frequencies is not None:
        prior = sources.frequencies[None]
    elif mixture.prior == "by_name":
        has_namesake = sources.namesakes.any(axis=1, keepdims=True)
        prior = _normalised(np.where(has_namesake, sources.namesakes, uniform))
    else:
        prior = from_table(mixture.prior, sources, "mixture.prior")
    if mixture.method == "fixed":
        return prior
    return (1 - _UNIFORM_SHARE_OF_PRIOR) * prior + _UNIFORM_SHARE_OF_PRIOR * uniform


def from_table(table: Mapping[str, Any], sources: Sources, origin: str) -> Weights:
    """Read {source: weight} or {output: {source: weight}}. An output that is left out is uniform."""
    by_output = any(isinstance(value, Mapping) for value in table.values())
    weights = sources.offered.astype(np.float64)
    if not sources.names:
        return weights
    for output, row in (table if by_output else dict.fromkeys(sources.outputs, table)).items():
        if output not in sources.outputs:
            raise InputError(f"{origin}: there is no output {output!r}; {suggest(output, sources.outputs)}")
        if unknown := sorted(row.keys() - set(sources.names)):
            raise InputError(
                f"{origin}: there is no source {unknown[0]!r}; {suggest(unknown[0], sources.names)}"
            )
        index = sources.outputs.index(output)
        weights[index] *= [row.get(name, 0.0) for name in sources.names]
        if not (np.all(weights[index] >= 0) and 0 < weights[index].sum() < np.inf):
            raise InputError(
                f"{origin}: {output!r} needs a weight above 0 on a source that has it, and none below"
            )
    return _normalised(weights)


def as_table(weights: Weights, sources: Sources) -> dict[str, dict[str, float]]:
    return {
        output: dict(zip(sources.names, row.tolist(), strict=True))
        for output, row in zip(sources.outputs, weights, strict=True)
    }


def _normalised(values: ArrayLike) -> Weights:
    return np.asarray(values / np.sum(values, axis=1, keepdims=True), dtype=np.float64)

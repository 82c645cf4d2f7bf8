"""Gradient Subspace Distance (Gu, Kamath and Wu, arXiv:2303.01256), on the gradients of the head.

It reads the private images without any noise, and is not charged: as a baseline it has that advantage.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from experiments.harness.bench import Bench, Changes, Figures, fixed_at, varied
from mixmin.config.schema import Config
from mixmin.data.images.records import Images
from mixmin.mixture.priors import as_table
from mixmin.runs.run import Run
from mixmin.tasks.supervised.task import SupervisedTask

_RANK = 16
_RECORDS = 500


def closest_set(bench: Bench, config: Config) -> Changes:
    """Uniform over the sources of the closest set of images. Sources that share their images all tie."""
    anywhere = varied(config, {"mixture.method": "uniform", "privacy.epsilon": np.inf})
    return fixed_at(bench.once(anywhere, "gradient subspace", _choose)["weights"])


def subspace_distance(gradients: NDArray[Any], others: NDArray[Any], rank: int = _RANK) -> float:
    """From 0, where the top right singular vectors of both [records, parameters] span one space, to 1."""
    rank = min(rank, *gradients.shape, *others.shape)
    ours, theirs = (_top_directions(matrix, rank) for matrix in (gradients, others))
    return float(np.sqrt(max(0, 1 - np.square(ours @ theirs.T).sum() / rank)))


def _top_directions(matrix: NDArray[Any], rank: int) -> NDArray[Any]:
    """By way of the Gram matrix, since there are far fewer records than parameters."""
    left = np.linalg.eigh(matrix @ matrix.T)[1][:, -rank:]
    return np.asarray(np.linalg.qr(matrix.T @ left)[0].T)


def _choose(run: Run) -> Figures:
    task, generator = run.task, np.random.default_rng(run.config.seed)
    assert isinstance(task, SupervisedTask)
    model, sources = task.start(), task.sources

    def gradients(records: Images) -> NDArray[Any]:
        sample = records.select(np.sort(generator.permutation(len(records))[:_RECORDS]))
        probabilities = task.apply(model, sample)
        errors = probabilities - generator.integers(2, size=probabilities.shape)
        return np.asarray(errors[:, :, None] * task.embed(model, sample)[:, None]).reshape(len(sample), -1)

    private = gradients(run.partition(run.private_data.records, "train"))
    distances = np.array([subspace_distance(private, gradients(pool)) for pool in task.public.pools])
    by_source = np.where(sources.offered, distances[sources.pools], np.inf)
    closest = by_source == by_source.min(axis=1, keepdims=True)
    return {"weights": as_table(closest / closest.sum(axis=1, keepdims=True), sources)}

"""Run the learner on problems, and measure how far it ends from the exact optimum."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Literal

import numpy as np

from experiments.harness.learner_problems import Problem
from mixmin.mixture import descend, exact_optimum, learn_mixture, mixture_loss, plan_learner
from mixmin.mixture.scores import Array
from mixmin.privacy.accounting import budget_mu
from mixmin.privacy.keys import SecretKey

EPSILON, DELTA = 1.0, 1e-5

Learner = Callable[[Problem, int], Array]
"""From a problem and a seed for the noise to weights."""
JudgedOn = Literal["sample", "population"]
Figures = dict[str, dict[str, float]]
"""For each learner, each measure's mean over problems and seeds."""


def adaptive(count_factor: float | None = 1) -> Learner:
    """The defaults, told `count_factor` times the true number of units, or left to take a noisy count."""

    def learn(problem: Problem, seed: int) -> Array:
        return learn_mixture(
            problem.log_likelihoods,
            epsilon=EPSILON,
            delta=DELTA,
            units=problem.units,
            num_units=count_factor and count_factor * problem.num_units,
            likelihood=problem.likelihood,
            prior=problem.prior,
            insecure_seed=seed,
        ).weights

    return learn


def published(problem: Problem, seed: int) -> Array:
    num_outputs, num_sources = problem.prior.shape
    mechanism = plan_learner(
        budget_mu(EPSILON, DELTA),
        num_units=problem.num_units,
        num_outputs=num_outputs,
        num_sources=num_sources,
        likelihood=problem.likelihood,
        rule="published",
    )
    return descend(
        problem.log_likelihoods,
        problem.units,
        mechanism=mechanism,
        key=SecretKey.insecure(seed),
        num_units=problem.num_units,
        prior=problem.prior,
        likelihood=problem.likelihood,
        rule="published",
    )


BOTH_RULES: Mapping[str, Learner] = {"adaptive": adaptive(), "published": published}


class ExcessLoss:
    """Judges weights on a problem's units, between the exact optimum and the prior."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._optimum = exact_optimum(problem.log_likelihoods, problem.units)
        self._least_loss = mixture_loss(self._optimum, problem.log_likelihoods, problem.units)
        self._prior_excess = self._excess(problem.prior)

    def measure(self, weights: Array) -> dict[str, float]:
        excess = self._excess(weights)
        return {
            "leftover": excess / self._prior_excess,
            "excess": excess,
            "total_variation": float(np.abs(weights - self._optimum).sum(axis=1).mean() / 2),
        }

    def _excess(self, weights: Array) -> float:
        return mixture_loss(weights, self._problem.log_likelihoods, self._problem.units) - self._least_loss


def compare(
    populations: Iterable[Problem],
    num_units: int,
    num_seeds: int,
    learners: Mapping[str, Learner] = BOTH_RULES,
    judged_on: JudgedOn = "sample",
) -> Figures:
    """Each learner beside the prior, on one sample of `num_units` from each population."""
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in ("prior", *learners)}
    for index, population in enumerate(populations):
        problem = population.draw(num_units, seed=index)
        excess_loss = ExcessLoss(problem if judged_on == "sample" else population)
        runs["prior"].append(excess_loss.measure(problem.prior))
        for name, seed in itertools.product(learners, range(num_seeds)):
            runs[name].append(excess_loss.measure(learners[name](problem, index * num_seeds + seed)))
    return {name: _summarise(measures) for name, measures in runs.items()}


def _summarise(runs: list[dict[str, float]]) -> dict[str, float]:
    summary = {measure: np.mean([run[measure] for run in runs]) for measure in runs[0]}
    summary["worst_leftover"] = np.max([run["leftover"] for run in runs])
    return {measure: round(float(value), 5) for measure, value in summary.items()}

"""The ways of choosing a mixture that the studies compare. All else in a config stays as it is."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from experiments.harness.bench import Bench, Changes, Figures, fixed_at, seeded, varied
from experiments.harness.mixtures.gradient_subspace import closest_set
from experiments.harness.mixtures.random_search import NUM_CANDIDATES, searched
from mixmin.config.schema import Config

METHODS = {
    "none": "no pretraining",
    "uniform": "uniform",
    "natural": "in proportion to size",
    "search": "random search",
    "subspace": "Gradient Subspace Distance (not private)",
    "published": "published rule, trained proxies",
    "published_rule": "published rule, our proxies",
    "learned": "learned, parallel",
    "learned_sequential": "learned, sequential",
    "namesake": "the label of the same name",
    "namesake_learned": "learned from that prior, parallel",
    "namesake_learned_sequential": "learned from that prior, sequential",
    "not_private": "learned without privacy",
}

_LEARNED: Changes = {
    "mixture.method": "learned",
    "mixture.prior": "uniform",
    "mixture.rule": "adaptive",
    "privacy.composition": "parallel",
}
_SEQUENTIAL, _BY_NAME = {"privacy.composition": "sequential"}, {"mixture.prior": "by_name"}
_CHANGES: dict[str, Changes] = {
    "none": {"mixture.method": "uniform", "pretrain.steps": 0},
    "uniform": {"mixture.method": "uniform"},
    "natural": {"mixture.method": "natural"},
    "published_rule": {"mixture.rule": "published"},
    "learned": {},
    "learned_sequential": _SEQUENTIAL,
    "namesake": {"mixture.method": "fixed"} | _BY_NAME,
    "namesake_learned": _BY_NAME,
    "namesake_learned_sequential": _BY_NAME | _SEQUENTIAL,
}


@dataclass(frozen=True)
class Mixtures:
    """A mixture that reads no private data leaves all training units, and all of ε, to finetuning."""

    bench: Bench
    trained_proxies: Changes = field(default_factory=dict)
    num_candidates: int = NUM_CANDIDATES

    def runs(self, config: Config, method: str, seeds: Iterable[int]) -> list[Figures]:
        return [self.bench.run(self.configured(varied(config, seeded(seed)), method)) for seed in seeds]

    def scores(self, config: Config, method: str, seeds: Iterable[int]) -> list[float | None]:
        return [figures["score"] for figures in self.runs(config, method, seeds)]

    def configured(self, config: Config, method: str) -> Config:
        if method == "search":
            return varied(
                config, _LEARNED, searched(self.bench, varied(config, _LEARNED), self.num_candidates)
            )
        if method == "subspace":
            return varied(config, _LEARNED, closest_set(self.bench, varied(config, _LEARNED)))
        if method == "published":
            return varied(config, _LEARNED, _CHANGES["published_rule"], self.trained_proxies)
        if method == "not_private":
            from_all_units = varied(config, _LEARNED, _SEQUENTIAL, {"privacy.epsilon": math.inf})
            return varied(config, _LEARNED, fixed_at(self.bench.weights(from_all_units)))
        return varied(config, _LEARNED, _CHANGES[method])

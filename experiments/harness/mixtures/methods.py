"""The ways of choosing a mixture that a study compares. All else in a config stays as it is."""

from __future__ import annotations

import math
from dataclasses import dataclass

from experiments.harness.bench import Bench, Changes, fixed_at, varied
from experiments.harness.mixtures.random_search import NUM_CANDIDATES, searched
from mixmin.config.schema import Config

_CHANGES: dict[str, Changes] = {
    "none": {"mixture.method": "uniform", "pretrain.steps": 0},
    "uniform": {"mixture.method": "uniform"},
    "natural": {"mixture.method": "natural"},
    "learned": {},
}


@dataclass(frozen=True)
class Mixtures:
    """A mixture that reads no private data leaves all training units, and all of ε, to finetuning."""

    bench: Bench
    num_candidates: int = NUM_CANDIDATES

    def configured(self, config: Config, method: str) -> Config:
        if method == "search":
            return varied(config, searched(self.bench, config, self.num_candidates))
        if method == "not_private":
            from_all_units = varied(config, {"privacy.epsilon": math.inf})
            return varied(config, fixed_at(self.bench.weights(from_all_units)))
        return varied(config, _CHANGES[method])

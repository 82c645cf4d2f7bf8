"""The one mechanism: a Poisson-subsampled Gaussian sum, repeated."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixmin.privacy.keys import Float, SecretKey, UnitTags
from mixmin.privacy.noise import Noise

Observer = Callable[[int, Any], None]
"""Called with each step's number and its noisy sum, which the guarantee covers. Audits listen here."""


@dataclass(frozen=True)
class GaussianMechanism:
    """The rate, the steps and the noise, held once for the sampler and for the accountant.

    Guarantee: if at each step the caller sums one vector of norm at most `clip_norm` for each unit that
    `sample` picks, and uses that sum only through `add_noise`, then all the noisy sums together satisfy
    the (ε, δ) that `accounting.epsilon_spent` gives, for adding or removing one unit. A unit's vector may
    depend on its own records and on earlier noisy sums, and on nothing else that is private.
    """

    noise_multiplier: float
    sample_rate: float
    steps: int
    failure: float = 0.0
    """The chance that the caller's output shows more than its noisy sums, as a thresholded histogram does
    when it names one unit's own value. It counts towards δ."""

    def __post_init__(self) -> None:
        if not 0 <= self.noise_multiplier < math.inf:
            raise ValueError(f"noise_multiplier must be finite and at least 0, not {self.noise_multiplier}")
        if not 0 < self.sample_rate <= 1:
            raise ValueError(f"sample_rate must be above 0 and at most 1, not {self.sample_rate}")
        if not 0 <= self.failure < 1:
            raise ValueError(f"failure must be at least 0 and below 1, not {self.failure}")
        if not self.steps >= 1:
            raise ValueError(f"steps must be at least 1, not {self.steps}")

    def sample(self, units: UnitTags, key: SecretKey, step: int) -> NDArray[np.bool_]:
        """Pick each unit independently with probability `sample_rate`. The batch may be empty."""
        self._require_accounted(step)
        if self.sample_rate == 1:
            return np.ones(len(units), dtype=np.bool_)
        return key.uniform_per_unit(units, "sample", step) < self.sample_rate

    def add_noise(self, total: NDArray[Float], clip_norm: float, key: SecretKey, step: int) -> NDArray[Float]:
        """`total` plus the step's noise, on a grid. Call it once a step, with all that the step releases."""
        noise = self.noise(total.size, clip_norm, key, step)
        return total if noise is None else noise.added_to(total)

    def noise(self, size: int, clip_norm: float, key: SecretKey, step: int) -> Noise | None:
        """What `add_noise` adds, for a sum on an accelerator."""
        self._require_accounted(step)
        if self.noise_multiplier == 0:
            return None
        return Noise(self.noise_multiplier * clip_norm, size, key.derive("noise", step))

    def _require_accounted(self, step: int) -> None:
        if not 0 <= step < self.steps:
            raise ValueError(f"step {step} is outside the {self.steps} steps that were accounted for")


def noisy_count(num_units: int, mechanism: GaussianMechanism, key: SecretKey) -> int:
    """The number of units, with noise, and at least 1.

    Guarantee: that of `mechanism`, which is one full-batch step, since a unit changes the count by 1.
    """
    if (mechanism.sample_rate, mechanism.steps) != (1, 1):
        raise ValueError("a count is one step on the full batch")
    noisy = mechanism.add_noise(np.array([num_units], dtype=np.float64), 1.0, key, 0)
    return max(1, round(noisy[0]))

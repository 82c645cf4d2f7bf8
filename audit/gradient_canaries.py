"""Units whose gradient is far too long, and points along a coordinate of their own.

The model gains one parameter a canary. A canary's records go through the same sampling, backward pass,
clipping and noise as all others; nothing is written into the sum.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from audit.bounds import Array
from audit.setting import Setting
from mixmin.privacy.clipping import Batch, Loss
from mixmin.privacy.clipping.outer import LEFT, RIGHT
from mixmin.privacy.dp_sgd import Rows, UnitExamples
from mixmin.privacy.keys import tag_units
from mixmin.privacy.plan import COUNT, FINETUNE, RANGES
from mixmin.training.steps import Audit, Gradient, Outer

_TIMES_THE_CLIP_NORM = 100.0
_SLOT, _PUSH = "canary_slot", "canary_push"


class GradientCanaries:
    """A canary pushes one way and the other in turn, so that noise which repeats cancels in its score."""

    def __init__(self, setting: Setting, ids: Sequence[str], num_records: int) -> None:
        self._tags, self._num_records = tag_units(ids), num_records
        self._push = _TIMES_THE_CLIP_NORM * setting.run.config.finetune.clip_norm
        # Finetuning, and a refit after it, count as they would in the likelihood ratio.
        queries = setting.run.plan.stages[FINETUNE]
        phases = [query.mechanism for query in queries if query.name not in (COUNT[FINETUNE], RANGES)]
        self._say_by_phase = [one.sample_rate / (one.noise_multiplier or 1) ** 2 for one in phases]
        self._deviations = [
            (one.noise_multiplier or 1) * setting.run.config.finetune.clip_norm for one in phases
        ]
        self.start(np.zeros(len(ids), dtype=np.bool_))

    def start(self, included: NDArray[np.bool_]) -> None:
        """Begin a run."""
        self._places = torch.arange(-len(self._tags), 0)
        """Of the canaries in a noisy sum."""
        self._slots, self._phase, self._sign = np.flatnonzero(included), -1, 1.0
        self.scores: Array = np.zeros(len(included))
        self.holes: Array = np.zeros(len(included))
        """How often a canary's coordinate was a number that scaled noise alone never is."""

    def observe(self, step: int, noisy_sum: Tensor) -> None:
        self._phase += step == 0
        own = noisy_sum.cpu()[self._places].double().numpy()
        self.scores += self._say_by_phase[self._phase] * self._sign * own
        self.holes += _in_a_hole(own.astype(np.float32), self._deviations[self._phase])
        self._sign = -self._sign

    @property
    def audit(self) -> Audit:
        return Audit(self.observe, self._added_to)

    def _added_to(self, phase: Gradient | Outer) -> Gradient | Outer:
        """To every phase, so that those which measure are audited like those which train."""
        if isinstance(phase, Outer):
            return self._as_columns(phase)
        self._places = torch.arange(-len(self._tags), 0)
        device = next(phase.module.parameters()).device
        slots = nn.Embedding.from_pretrained(torch.zeros(len(self._tags), 1, device=device), freeze=False)
        return replace(
            phase,
            module=nn.ModuleDict({"model": phase.module, "slots": slots}).eval(),
            loss=_LossWithCanaries(phase.loss),
            head=tuple(f"model.{name}" for name in phase.head),
            examples=self._with_canaries(phase.examples),
        )

    def _as_columns(self, real: Outer) -> Outer:
        """Each canary has a cell of its own, in a square of further rows and columns."""
        marked, (height, width), slots = (
            self._with_canaries(real.examples),
            real.shape,
            np.arange(len(self._tags)),
        )
        side = math.isqrt(len(slots)) + 1
        self._places = torch.from_numpy((height + slots // side) * (width + side) + width + slots % side)

        def load(rows: Rows, draws: Array) -> Batch:
            batch = marked.load(rows, draws)
            is_real = (batch[_PUSH] == 0)[:, None]
            left, right = (
                batch[name].where(is_real, 0) if name in batch else torch.zeros(len(rows), size)
                for name, size in ((LEFT, height), (RIGHT, width))
            )
            row, column = (
                torch.eye(side)[one] * ~is_real for one in (batch[_SLOT] // side, batch[_SLOT] % side)
            )
            return {
                LEFT: torch.cat([left, batch[_PUSH][:, None] * row], dim=1),
                RIGHT: torch.cat([right, column], dim=1),
            }

        return Outer(replace(marked, load=load), (height + side, width + side))

    def _with_canaries(self, real: UnitExamples) -> UnitExamples:
        units = np.arange(len(self._slots)).repeat(self._num_records)
        slots = np.concatenate([np.zeros_like(real.owners), self._slots[units]])

        def load(rows: Rows, draws: Array) -> Batch:
            is_canary = rows >= len(real.owners)
            marks = _marks(slots[rows], is_canary * self._sign * self._push)
            # Among real records a canary needs an input, of which its loss takes no notice.
            return marks if is_canary.all() else real.load(np.where(is_canary, 0, rows), draws) | marks

        return UnitExamples(
            np.concatenate([real.tags, self._tags[self._slots]]),
            np.concatenate([real.owners, len(real.tags) + units]),
            load,
            real.num_draws,
            None if real.groups is None else np.pad(real.groups, (0, len(self._slots))),
        )


@dataclass(frozen=True)
class _LossWithCanaries:
    loss: Loss

    def __call__(self, module: Any, batch: Batch) -> Tensor:
        pushed: Tensor = module["slots"](batch[_SLOT])[:, 0] * batch[_PUSH]
        inputs = {name: value for name, value in batch.items() if name not in (_SLOT, _PUSH)}
        return pushed + self.loss(module["model"], inputs) * (batch[_PUSH] == 0) if inputs else pushed


def _in_a_hole(values: NDArray[np.float32], deviation: float) -> NDArray[np.bool_]:
    """Whether no number in single precision gives each value when multiplied by `deviation` (Mironov,
    2012)."""
    nearest = (np.abs(values) / np.float32(deviation)).view(np.int32)
    tried = (nearest[:, None] + np.arange(-2, 3, dtype=np.int32)).clip(min=0).view(np.float32)
    return np.asarray((tried * np.float32(deviation) != np.abs(values)[:, None]).all(axis=1))


def _marks(slots: Rows, pushes: Array) -> Batch:
    return {_SLOT: torch.from_numpy(slots), _PUSH: torch.from_numpy(pushes).float()}

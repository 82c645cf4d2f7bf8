"""Decide, on three records, whether a model's units can be clipped in one pass.

Shapes cannot tell: a table of positions, or a sequence that comes time first, may have as many rows as the
batch has records. So each record's loss is sent back as NaN, which crosses even weights of zero, and a tap
is kept only if the NaN arrives in that record's rows and nowhere else.

The records may be private. They choose between two ways to compute the same sum, and never cause a refusal.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from types import MethodType

import torch
from torch import Tensor, nn

from mixmin.privacy.clipping.mixing import find_mixing
from mixmin.privacy.clipping.objective import Batch, Objective, count_records, select
from mixmin.privacy.clipping.tracer import SiteKey, Tap, Trace

_PROBE_RECORDS = 3


@dataclass(frozen=True)
class Plan:
    """What a probe found. A pass whose taps differ from `layout` must be thrown away."""

    layout: list[tuple[SiteKey, int]]
    uncovered: frozenset[int]
    """The parameters with a use that no rule covers. If there is one, units are clipped one at a time."""
    conclusive: bool = True
    """False if other records might give another answer."""


def probe_records(batch: Batch) -> Batch:
    """The first, middle and last record, which are the likeliest to differ."""
    last = count_records(batch) - 1
    return select(batch, [0, (last + 1) // 2, last])


def make_plan(objective: Objective, records: Batch) -> Plan:
    """Find the sites whose rows belong to the records, in order."""
    excluded: set[SiteKey] = set()
    while True:
        try:
            with objective.repeatable_randomness(), objective.buffers_kept():
                plan, misplaced = _try_taps(objective, records, excluded)
        except RuntimeError:
            # Activation checkpointing, for one, cannot be tapped. An error of the model's own comes again.
            return Plan([], frozenset(range(len(objective.parameters))), conclusive=False)
        if not misplaced:
            return plan
        # Untapped, a site's output may become an operand, and be tapped where it does meet the records.
        excluded |= misplaced


def _try_taps(objective: Objective, records: Batch, excluded: set[SiteKey]) -> tuple[Plan, set[SiteKey]]:
    arrivals: list[tuple[SiteKey, Tensor]] = []

    def listen(tap: Tap, _: Tensor | None, gradient: Tensor) -> None:
        arrivals.append((tap.key, gradient.isnan().reshape(_PROBE_RECORDS, -1).any(1).cpu()))

    fresh = select(records, list(range(_PROBE_RECORDS)))  # A model may write to its input.
    trace = Trace(objective, fresh, lambda key: key not in excluded, listen)
    uncovered = trace.backward(torch.ones(_PROBE_RECORDS), retain_graph=True)
    healthy = not any(rows.any() for _, rows in arrivals)
    unproven = {key for key, _ in arrivals}
    misplaced: set[SiteKey] = set()
    for marked in torch.eye(_PROBE_RECORDS, dtype=torch.bool) if healthy else ():
        arrivals.clear()
        trace.backward(torch.where(marked, torch.nan, 1.0), retain_graph=True)
        misplaced |= {key for key, rows in arrivals if rows[~marked].any()}
        unproven -= {key for key, rows in arrivals if rows.any()}
    uncovered = uncovered.union(*(sources for _, sources in unproven))
    return Plan(trace.layout, frozenset(uncovered), conclusive=not unproven), misplaced


@dataclass
class _Findings:
    independent: bool = False
    plans: dict[Hashable, Plan] = field(default_factory=dict)


_FINDINGS: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, _Findings]] = weakref.WeakKeyDictionary()
_REMEMBERED_SETTINGS = 8


class Prober:
    """Probes a model once for each loss, set of trained parameters, mode of its layers and record shape."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._loss: Hashable = object()
        # Held weakly, since a loss may refer to the model. One that cannot be is known to this prober alone.
        with suppress(TypeError):
            loss = objective.loss
            reference = weakref.WeakMethod(loss) if isinstance(loss, MethodType) else weakref.ref(loss)
            hash(reference)
            self._loss = reference

    def plan_for(self, batch: Batch) -> Plan | None:
        """The plan for one pass over `batch`, or None if its units must go one at a time."""
        findings = self._findings()
        shapes = tuple((name, value.shape[1:], value.dtype) for name, value in batch.items())
        plan = findings.plans.get(shapes) or make_plan(self._objective, probe_records(batch))
        if plan.conclusive:
            findings.plans[shapes] = plan
        if plan.uncovered:
            return None
        if not findings.independent:
            findings.independent = self._shows_independence(probe_records(batch))
        return plan if findings.independent else None

    def _shows_independence(self, records: Batch) -> bool:
        varied = any(not torch.equal(value, value.roll(1, 0)) for value in records.values())
        finite = all(value.isfinite().all() for value in records.values())
        return varied and finite and find_mixing(self._objective, records) is None

    def _findings(self) -> _Findings:
        model = self._objective.model
        layers = tuple((id(layer), layer.training, len(layer._forward_hooks)) for layer in model.modules())
        setting = (self._loss, self._objective.autocast, tuple(self._objective.names), layers)
        known = _FINDINGS.setdefault(model, {})
        if setting not in known and len(known) >= _REMEMBERED_SETTINGS:
            del known[next(iter(known))]
        return known.setdefault(setting, _Findings())

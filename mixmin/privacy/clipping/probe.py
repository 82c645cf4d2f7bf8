"""Decide, on a few records, whether a model's units can be clipped in one pass.

Shapes cannot tell: a table of positions, or a sequence that comes time first, may have as many rows as the
batch has records. So each record's loss is sent back as NaN, which crosses even weights of zero, and a tap
is kept only if the NaN arrives in that record's rows and nowhere else.

The records may be private. They choose between two ways to compute the same sum, and never cause a refusal.
"""

from __future__ import annotations

import inspect
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from mixmin.privacy.clipping.mixing import find_mixing, probe_records
from mixmin.privacy.clipping.objective import Batch, Objective, count_records, select
from mixmin.privacy.clipping.state import state_restored
from mixmin.privacy.clipping.tracer import SiteKey, Tap, Trace


@dataclass(frozen=True)
class Plan:
    """What a probe found."""

    layout: list[tuple[SiteKey, int]]
    uncovered: frozenset[int]
    """The parameters with a use that no rule covers. If there is one, units are clipped one at a time."""
    paths: set[int]
    """The ways through the model that the probed batches took."""
    conclusive: bool = True
    """False if other records might give another answer."""
    reorders: bool = False
    """Whether a layer's rows may come in an order that depends on the data, as they do for experts."""
    fresh: bool = True
    """Whether the batch at hand is the one that was probed."""

    def admits(self, trace: Trace) -> bool:
        """Whether the probe speaks for this pass. If not, the pass must be thrown away."""
        if self.fresh and trace.layout == self.layout:
            self.paths.add(trace.path)
        return trace.layout == self.layout and trace.path in self.paths


def make_plan(objective: Objective, batch: Batch) -> Plan:
    """Find the sites whose rows belong to the records, in order."""
    chosen = probe_records(batch)
    # Never as many records as the batch has, so that rows which do not grow with them show in the layout.
    records = select(batch, [*chosen, 0] if count_records(batch) == len(chosen) else chosen)
    excluded: set[SiteKey] = set()
    while True:
        try:
            with objective.repeatable_randomness(), state_restored(objective.model):
                plan, misplaced = _try_taps(objective, records, excluded)
        except Exception:
            # Code under torch.func, for one, cannot be tapped. An error of the model's own comes again.
            return Plan([], frozenset(range(len(objective.parameters))), set(), conclusive=False)
        if not misplaced:
            return plan
        # Untapped, a site's output may become an operand, and be tapped where it does meet the records.
        excluded |= misplaced


def _try_taps(objective: Objective, records: Batch, excluded: set[SiteKey]) -> tuple[Plan, set[SiteKey]]:
    num_records = count_records(records)
    heard: list[tuple[Tap, Tensor, int]] = []
    trace = Trace(
        objective,
        records,
        lambda key: key not in excluded,
        lambda tap, _, gradient: heard.append((tap, gradient, gradient._version)),
    )

    def send_back(marked: Tensor) -> tuple[set[int], list[Tensor]]:
        """The parameters that autograd reaches, and for each tap the records in whose rows there is a NaN."""
        heard.clear()
        reached = trace.backward(torch.where(marked, torch.nan, 1.0), retain_graph=True)
        return reached, [gradient.isnan().reshape(num_records, -1).any(1).cpu() for _, gradient, _ in heard]

    uncovered, arrivals = send_back(torch.zeros(num_records, dtype=torch.bool))
    taps = [tap for tap, _, _ in heard]
    # A gradient may be held until the end of the pass, so nothing further back may write to it.
    misplaced = {tap.key for tap, gradient, version in heard if gradient._version != version}
    proofs: Counter[int] = Counter()
    healthy = not any(rows.any() for rows in arrivals)
    for marked in torch.eye(num_records, dtype=torch.bool) if healthy else ():
        _, arrivals = send_back(marked)
        for (tap, _, _), rows in zip(heard, arrivals, strict=True):
            proofs[id(tap)] += bool(rows.any())
            if rows[~marked].any():
                misplaced.add(tap.key)
    heard.clear()
    # One record would not do: the middle one keeps its place when the order is reversed.
    unproven = [tap.key[1] for tap in taps if proofs[id(tap)] < 2]
    uncovered = uncovered.union(*unproven)
    return Plan(trace.layout, frozenset(uncovered), set(), not unproven, trace.reordered), misplaced


_PLANS: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Plan]] = weakref.WeakKeyDictionary()
_REMEMBERED_PLANS = 256


def plans_for(objective: Objective, batch: Batch) -> Iterator[Plan]:
    """Plans to try for one pass over `batch`: the remembered one, then a new one, where they are usable."""
    known, setting = _PLANS.setdefault(objective.model, {}), _setting(objective, batch)
    if (remembered := known.get(setting)) is not None:
        if remembered.uncovered:
            return
        yield remembered

    plan = make_plan(objective, batch)
    if not plan.uncovered and find_mixing(objective, batch) is not None:
        return
    if remembered is not None and remembered.layout == plan.layout:
        plan.paths.update(remembered.paths)
    if plan.conclusive and _is_telling(batch):
        if len(known) >= _REMEMBERED_PLANS:
            del known[next(iter(known))]
        known[setting] = replace(plan, fresh=False)
    if not plan.uncovered:
        yield plan


def _is_telling(batch: Batch) -> bool:
    """Records that are all alike, or not finite, cannot show how others would be mixed."""
    chosen = probe_records(batch)
    return chosen[0] != chosen[1] and all(value[chosen].isfinite().all() for value in batch.values())


def _setting(objective: Objective, batch: Batch) -> Hashable:
    layers = tuple(
        (id(layer), layer.training, len(layer._backward_hooks), len(layer._backward_pre_hooks))
        for layer in objective.model.modules()
    )
    trained = tuple((id(parameter), bool(parameter._backward_hooks)) for parameter in objective.parameters)
    shapes = tuple((name, value.shape[1:], value.dtype) for name, value in batch.items())
    return _identity(objective.loss), objective.autocast, hash((layers, trained)), shapes


def _identity(loss: object) -> Hashable:
    """The same for a lambda, method or partial that is made anew for each call, from the same objects.

    It holds ids, since the objects may refer to the model. One that is used again shows in the trace's path.
    """
    if isinstance(loss, partial):
        return _identity(loss.func), *loss.keywords, *map(id, [*loss.args, *loss.keywords.values()])
    if inspect.ismethod(loss):
        return _identity(loss.__func__), id(loss.__self__)
    if inspect.isfunction(loss):
        with suppress(ValueError):  # A variable of its closure has no value yet.
            bound = [cell.cell_contents for cell in loss.__closure__ or ()]
            defaults = [*(loss.__defaults__ or ()), *(loss.__kwdefaults__ or {}).values()]
            return loss.__code__, *map(id, bound + defaults)
    return id(loss)

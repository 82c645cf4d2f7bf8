"""Decide, on a few records, whether a model's units can be clipped in one pass.

That needs to know whose each row of a tapped call is. Shapes cannot tell: a table of position embeddings, or
a sequence that comes time first, may have as many rows as the batch has records. So each record's loss in
turn gets a gradient of NaN, which passes even through weights of zero, and a tap is kept only if the NaN
reaches that record's rows and no others. A site is tried with the records first, and then with time first.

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

from mixmin.privacy.clipping.fallback import cause_of, is_out_of_memory
from mixmin.privacy.clipping.mixing import find_mixing, probe_records
from mixmin.privacy.clipping.model_loss import Batch, ModelLoss, count_records, select
from mixmin.privacy.clipping.tracer import SiteKey, Tap, Trace

REORDERS = "a layer orders its rows by the data, as a mixture of experts does"
_NOT_FINITE = "a record that was probed has a gradient that is not finite"
_MAX_NAMED = 4
_MAX_RETRIES = 8


@dataclass(frozen=True)
class Probe:
    """How a model's forward pass can be tapped."""

    layout: list[tuple[SiteKey, int]]
    uncovered: frozenset[int]
    """The parameters with a use that no rule covers. If there is one, units are clipped one at a time."""
    paths: set[int]
    """The `Trace.path` of the records that were probed, and of each batch that they came from."""
    conclusive: bool = True
    """False if other records might give another answer."""
    reorders: bool = False
    """Whether a layer's rows may come in an order that depends on the data, as they do for experts."""
    fresh: bool = True
    """Whether the batch at hand is the one that was probed."""
    not_finite: tuple[int, ...] = ()
    """Which of the `probe_records` have a gradient that is not finite."""
    obstacle: str | None = None
    """Why units must be clipped one at a time, if they must."""

    def without_taps(self, model_loss: ModelLoss, cause: str) -> Probe:
        """For a model whose units must be clipped one at a time, though rules may cover its parameters."""
        if self.uncovered:
            return self
        return replace(self, uncovered=frozenset(range(len(model_loss.parameters))), obstacle=cause)

    def admits(self, trace: Trace) -> bool:
        """Whether this pass made the calls that were probed. If not, it must be thrown away."""
        if self.fresh and trace.layout == self.layout:
            self.paths.add(trace.path)
        return trace.layout == self.layout and trace.path in self.paths


def run_probe(model_loss: ModelLoss, batch: Batch) -> Probe:
    """Find the sites whose rows belong to the records, in order."""
    chosen = probe_records(batch)
    # Never as many records as the batch has, so that rows which do not grow with them show in the layout.
    records = select(batch, [*chosen, 0] if count_records(batch) == len(chosen) else chosen)
    excluded: set[SiteKey] = set()
    while True:
        try:
            with model_loss.dry_run():
                probe, misplaced = _try_taps(model_loss, records, excluded)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # Code under torch.func, for one, cannot be tapped. Autograd raises a real error again.
            return Probe([], frozenset(), set(), conclusive=False).without_taps(model_loss, cause_of(error))
        if not misplaced:
            return probe
        # Untapped, a site's output may become an operand, and be tapped where it does meet the records.
        excluded |= misplaced


def _try_taps(model_loss: ModelLoss, records: Batch, excluded: set[SiteKey]) -> tuple[Probe, set[SiteKey]]:
    num_records = count_records(records)
    calls: list[tuple[Tap, Tensor, int]] = []
    trace = Trace(
        model_loss,
        records,
        lambda key: key not in excluded,
        lambda tap, _, gradient: calls.append((tap, gradient, gradient._version)),
    )

    def backward_nan(marked: Tensor) -> tuple[set[int], list[Tensor]]:
        """The parameters that autograd reaches, and for each tap the records in whose rows there is a NaN."""
        calls.clear()
        reached = trace.backward(torch.where(marked, torch.nan, 1.0), retain_graph=True)
        return reached, [gradient.isnan().reshape(num_records, -1).any(1).cpu() for _, gradient, _ in calls]

    uncovered, arrivals = backward_nan(torch.zeros(num_records, dtype=torch.bool))
    taps = [tap for tap, _, _ in calls]
    # A gradient may be held until the end of the pass, so nothing further back may write to it.
    misplaced = {tap.key for tap, gradient, version in calls if gradient._version != version}
    confirmations: Counter[int] = Counter()
    not_finite = tuple(place for place in range(3) if any(rows[place] for rows in arrivals))
    finite = not any(rows.any() for rows in arrivals)
    for marked in torch.eye(num_records, dtype=torch.bool) if finite else ():
        _, arrivals = backward_nan(marked)
        for (tap, _, _), rows in zip(calls, arrivals, strict=True):
            confirmations[id(tap)] += bool(rows.any())
            if rows[~marked].any():
                misplaced.add(tap.key)
    calls.clear()
    # One record would not do: the middle one keeps its index when the order is reversed.
    unconfirmed = [tap.key.sources for tap in taps if confirmations[id(tap)] < 2]
    uncovered = uncovered.union(*unconfirmed)
    probe = Probe(trace.layout, frozenset(uncovered), {trace.path}, not unconfirmed, trace.reordered)
    if uncovered:
        names = [model_loss.names[index] for index in sorted(uncovered)]
        listed = ", ".join(names[:_MAX_NAMED]) + ", ..." * (len(names) > _MAX_NAMED)
        cause = "no rule covers the way that some parameters are used" if finite else _NOT_FINITE
        probe = replace(probe, not_finite=not_finite, obstacle=f"{cause} ({listed})")
    return probe, misplaced


_PROBES: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Probe]] = weakref.WeakKeyDictionary()
_MAX_CACHED_PROBES = 256


def probes_for(model_loss: ModelLoss, batch: Batch) -> Iterator[Probe]:
    """Probes to try for one pass over `batch`: the cached one, then a new one."""
    cache, key = _PROBES.setdefault(model_loss.model, {}), _cache_key(model_loss, batch)
    if (cached := cache.get(key)) is not None:
        yield cached
        if cached.uncovered:
            return

    probe, batch = _probe_finite_records(model_loss, batch)
    if not probe.uncovered and (layer := find_mixing(model_loss, batch)) is not None:
        if not probe.reorders:
            yield probe.without_taps(model_loss, f"one record's output depends on another's ({layer})")
            return
        probe = probe.without_taps(model_loss, REORDERS)
    if cached is not None and cached.layout == probe.layout:
        probe.paths.update(cached.paths)
    if probe.conclusive and _is_informative(batch):
        if len(cache) >= _MAX_CACHED_PROBES:
            del cache[next(iter(cache))]
        cache[key] = replace(probe, fresh=False)
    yield probe


def _probe_finite_records(model_loss: ModelLoss, batch: Batch) -> tuple[Probe, Batch]:
    """A record that is not finite shows nothing, and must not send all other units another way.

    Returns the probe and the records that are left. It vouches only for the path that they took.
    """
    probe = run_probe(model_loss, batch)
    for _ in range(_MAX_RETRIES):
        if not probe.not_finite:
            break
        chosen = probe_records(batch)
        copies = [_equal_to(batch, chosen[place]) for place in probe.not_finite]
        others = (~torch.stack(copies).any(0)).nonzero().flatten()
        if len(others) < 2 or not _is_varied(rest := select(batch, others)):
            break
        probe, batch = replace(run_probe(model_loss, rest), fresh=False), rest
    return probe, batch


def _equal_to(batch: Batch, record: int) -> Tensor:
    same = [(value == value[record]) | (value.isnan() & value[record].isnan()) for value in batch.values()]
    return torch.stack([entries.reshape(len(entries), -1).all(1) for entries in same]).all(0)


def _is_varied(batch: Batch) -> bool:
    first, other, _ = probe_records(batch)
    return first != other


def _is_informative(batch: Batch) -> bool:
    """Records that are all alike, or not finite, cannot show how others would be mixed."""
    chosen = probe_records(batch)
    return _is_varied(batch) and all(value[chosen].isfinite().all() for value in batch.values())


def _cache_key(model_loss: ModelLoss, batch: Batch) -> Hashable:
    layers = tuple(
        (id(layer), layer.training, len(layer._backward_hooks), len(layer._backward_pre_hooks))
        for layer in model_loss.model.modules()
    )
    trained = tuple((id(parameter), bool(parameter._backward_hooks)) for parameter in model_loss.parameters)
    shapes = tuple((name, value.shape[1:], value.dtype) for name, value in batch.items())
    return _identity(model_loss.loss), model_loss.autocast, hash((layers, trained)), shapes


def _identity(loss: object) -> Hashable:
    """The same for a lambda, method or partial that is made anew for each call, from the same objects.

    It holds ids, since the objects may refer to the model. A reused id shows in `Trace.path`.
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

"""The sum over units of clipped gradients."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing, suppress
from itertools import islice
from numbers import Integral, Real
from typing import Any, Final

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from mixmin.privacy.clipping.apart import Apart
from mixmin.privacy.clipping.batches import Load, Pack, pack_units, prefetch
from mixmin.privacy.clipping.check import check_once
from mixmin.privacy.clipping.dropout import WithoutDropout
from mixmin.privacy.clipping.fallback import BadValue, NoOnePass, NotApart, log_once
from mixmin.privacy.clipping.model_loss import Batch, Loss, ModelLoss, count_records, select
from mixmin.privacy.clipping.one_pass import add_in_one_pass
from mixmin.privacy.clipping.precision import full_precision
from mixmin.privacy.clipping.state import parameters_unchanged
from mixmin.privacy.clipping.total import MOST_UNITS_IN_SINGLE, ClippedTotal
from mixmin.privacy.keys import unit_ids

Part = tuple[NDArray[Any], Load]
"""Some whole units of a logical batch: the unit of each record, and what loads the records."""

_Passed = list[tuple[Pack, Load, Tensor]]
"""Packs that took one pass, each with whether that left each of its units out."""

_IMPRECISE = "a unit's gradient is not finite, or its terms cancel too nearly for its norm to be trusted"


class Clipper:
    """Sums, over the units of a logical batch, the clipped gradient of each unit's mean loss.

    Guarantee: adding or removing one unit moves `sum` by at most `clip_norm` in L2 norm, up to rounding,
    whatever its records hold and however many they are. A gradient that is not finite counts as zero. The
    model's buffers, attributes and `.grad`s are left as they were, and a model that writes to a parameter is
    refused. This rests on no test of the model. Each record's loss is computed as if that record were alone
    (`apart`), and where the model's code does not allow that, each unit has a pass of its own. Which of the
    two a unit gets follows from the code and from its own records. The model and the loss must keep nothing
    between calls outside the model's layers.

    On an accelerator, or below single precision, the size of a batch chooses kernels that round differently.
    There physical batches are padded to one size, so that no unit changes how the others are computed.
    `half_precision` says that the model or the loss goes below single precision by itself.

    With `head_share`, the parameters named in `head` are clipped to sqrt(head_share) × clip_norm and the
    rest to sqrt(1 - head_share) × clip_norm. With `autocast`, the forward pass is in bf16; norms and sums
    are in fp32 (or fp64, for a model in fp64). A `clip_norm` of infinity clips nothing and guarantees
    nothing: it is for baselines without privacy.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        *,
        clip_norm: float,
        physical_batch_size: int,
        head: Collection[str] = (),
        head_share: float | None = None,
        autocast: bool = False,
        half_precision: bool = False,
    ) -> None:
        if not _is_positive(clip_norm, Real):
            raise ValueError(f"clip_norm must be a number above 0, not {clip_norm!r}")
        if not _is_positive(physical_batch_size, Integral):
            raise ValueError(f"physical_batch_size must be an integer above 0, not {physical_batch_size!r}")
        self.clip_norm: Final = float(clip_norm)
        """The most that one unit can move the sum: what the noise must be scaled to."""
        self._model_loss = ModelLoss(model, loss, autocast=autocast)
        self._physical_batch_size = physical_batch_size
        self.device, self.dtype = self._model_loss.device, self._model_loss.dtype
        self.size = sum(parameter.numel() for parameter in self._model_loss.parameters)
        """The length of the sum."""
        self._on_cpu = self.device.type == "cpu"
        is_stored_in_half = self._model_loss.rounding > torch.finfo(torch.float32).eps
        self._pads = not self._on_cpu or autocast or half_precision or is_stored_in_half
        self._groups, shares = _clipping_groups(self._model_loss.names, head, head_share)
        self._clip_norms = [math.sqrt(share) * clip_norm for share in shares]

    def sum(self, units: NDArray[Any], load: Load) -> Tensor:
        """One flat tensor on the model's device: the trained parameters, in `named_parameters()` order.

        `units[i]` is the unit of record i, and `load(indices)` gives those records. Two physical batches
        are held at a time, however many there are. Here the host waits for an accelerator
        twice: to learn which units need a pass of their own, and that no parameter has changed.
        """
        is_long = len(units) > MOST_UNITS_IN_SINGLE
        return self.sum_parts([(units, load)], len(np.unique(units)) if is_long else 0)

    def sum_parts(self, parts: Iterable[Part], num_units: int = 0) -> Tensor:
        """The same for a logical batch that comes in parts, whose tensors may differ in shape.

        With a `num_units` above `MOST_UNITS_IN_SINGLE` the sum is in double precision.
        """
        seen: set[object] = set()
        previous = np.empty(0)
        passed: _Passed = []
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            full_precision(self.device),
            parameters_unchanged(self._model_loss.model),
        ):
            total = ClippedTotal(self._model_loss, self._groups, self._clip_norms, num_units)
            for units, load in parts:
                # A batch of one part may have millions of units, and skips this.
                seen.update(previous.tolist())
                if seen and not seen.isdisjoint(units.tolist()):
                    raise ValueError("a unit is in two parts of the batch, and would be clipped twice")
                previous = units
                passed += self._add_part(units, load, total)
                if self._on_cpu:  # There is nothing to wait for, so the part need not be held.
                    self._add_left_out(passed, total)
            self._add_left_out(passed, total)
            return total.finish()

    def dry_run(self, records: Batch, num_records: float = math.inf) -> None:
        """Repeat some `records` into the physical batches that need the most memory, and drop their sum.

        `num_records` is the most that a logical batch can hold, which matters where nothing is padded.
        """
        size, count = self._physical_batch_size, count_records(records)
        size = size if self._pads else int(min(size, num_records))
        # Larger units have larger Gram matrices or formed gradients, and the largest take plain autograd.
        unit_sizes = [1] if self._on_cpu else [*(2**power for power in range((size - 1).bit_length())), size]
        self.sum_parts(
            (
                np.arange(size // unit_size * unit_size) // unit_size + index * size,
                lambda indices: select(records, torch.from_numpy(indices % count)),
            )
            for index, unit_size in enumerate(unit_sizes)
        )

    def estimated_bytes(self, records: Batch, num_records: float) -> float:
        """Of a physical batch and the sums beside it, from what autograd keeps of one of these records."""
        model_loss, kept = self._model_loss, list[int]()
        weights = {one.untyped_storage().data_ptr() for one in model_loss.model.parameters()}

        def noted(tensor: Tensor) -> Tensor:
            if (
                tensor.layout == torch.strided
                and (storage := tensor.untyped_storage()).data_ptr() not in weights
            ):
                kept.append(storage.nbytes())
            return tensor.detach()

        with (
            torch.enable_grad(),
            model_loss.isolated(),
            torch.autograd.graph.saved_tensors_hooks(noted, lambda one: one),
        ):
            WithoutDropout().forward(model_loss.losses, select(records, [0]))
        count = self._physical_batch_size if self._pads else min(self._physical_batch_size, num_records)
        return 2 * count * sum(kept) + 8 * self.size * self.dtype.itemsize

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of `flat`, by parameter name."""
        names, parameters = self._model_loss.names, self._model_loss.parameters
        parts = flat.split([parameter.numel() for parameter in parameters])
        return {name: part.view(p.shape) for name, part, p in zip(names, parts, parameters, strict=True)}

    def _add_part(self, units: NDArray[Any], load: Load, total: ClippedTotal) -> _Passed:
        packs, passed = pack_units(units, self._physical_batch_size, pad=self._pads), []
        with closing(prefetch(packs, load, self.device)) as batches:
            for pack in packs:
                if len(pack.sizes) == 1 and not pack.padded_to:
                    self._add_unit(islice(batches, len(pack.batches)), int(pack.sizes[0]), total)
                elif (left_out := self._add_units(next(batches), pack.sizes, total)) is not None:
                    passed.append((pack, load, left_out))
        return passed

    def _add_units(self, batch: Batch, sizes: NDArray[np.intp], total: ClippedTotal) -> Tensor | None:
        """Returns whether each unit was left out of the one pass, or None if all took a pass of their own."""
        try:
            return add_in_one_pass(self._model_loss, batch, sizes, total)
        except NoOnePass as obstacle:
            cause, kind = str(obstacle), type(obstacle)
        log_once(self._model_loss.model, cause)
        units = torch.arange(int(sizes.sum())).split(sizes.tolist())
        if kind is BadValue and self._pads and len(units) > 1:  # Autograd would round the others differently.
            places, found = torch.arange(count_records(batch)), []
            for half in np.array_split(np.arange(len(units)), 2):
                rows = torch.cat(units[half[0] : half[-1] + 1])
                left_out = self._add_units(select(batch, rows[places % len(rows)]), sizes[half], total)
                none = torch.zeros(len(half), dtype=torch.bool, device=self.device)
                found.append(none if left_out is None else left_out)
            return torch.cat(found)
        for rows in units:
            self._add_unit([select(batch, rows)], len(rows), total, may_be_apart=kind is not NotApart)
        return None

    def _add_left_out(self, passed: _Passed, total: ClippedTotal) -> None:
        """Read those units again, give each a pass of its own, and empty the list."""
        if not passed:
            return
        flags = torch.cat([left_out for _, _, left_out in passed]).cpu()
        by_pack = flags.split([len(pack.sizes) for pack, _, _ in passed])
        for (pack, load, _), left_out in zip(passed, by_pack, strict=True):
            for alone in map(pack.only, left_out.nonzero().flatten().tolist()):
                self._add_unit(prefetch([alone], load, self.device), int(alone.sizes[0]), total)
                log_once(self._model_loss.model, _IMPRECISE)
        passed.clear()

    def _add_unit(
        self, batches: Iterable[Batch], num_records: int, total: ClippedTotal, *, may_be_apart: bool = True
    ) -> None:
        """Add the gradient of one unit's mean loss by plain autograd, which needs no rule."""
        gradients: dict[int, Tensor] = {}
        for batch in batches:
            for index, part in self._gradients(batch, 1 / num_records, may_be_apart=may_be_apart).items():
                gradients[index] = gradients[index] + part if index in gradients else part
        total.add_unit(gradients)

    def _gradients(self, batch: Batch, share: float, *, may_be_apart: bool) -> dict[int, Tensor]:
        """Records are apart here too if they can be. Other units decide whether this one comes here, so it
        must get what the one pass would have given it."""
        model_loss, count = self._model_loss, count_records(batch)

        def by(mode: WithoutDropout) -> dict[int, Tensor]:
            with model_loss.isolated():
                losses = mode.forward(model_loss.losses, batch)
                return model_loss.gradients(mode, losses, torch.full((count,), share, dtype=torch.float64))

        if may_be_apart:
            with suppress(NoOnePass):
                return by(Apart(count))
        return by(WithoutDropout())


def clipped_gradient_sum(
    model: nn.Module, loss: Loss, batch: Batch, *, units: ArrayLike | Tensor, clip_norm: float
) -> dict[str, Tensor]:
    """The sum over units of the clipped gradient of the unit's mean loss, by parameter name.

    `batch` is a dict of tensors with the records first, `loss(model, batch)` gives one loss a record, and
    `units` holds an integer or a string a record, in any order. No noise is added, and no gradient is left on
    the model. Dropout is off. Inside `torch.autocast` the forward pass is in bf16.

    Guarantee: that of `Clipper`. Adding or removing one unit moves the sum by at most `clip_norm`. A model or
    a loss that means something else on each record by itself is refused.
    """
    if not _is_positive(clip_norm, Real) or clip_norm == math.inf:
        raise ValueError(f"clip_norm must be a finite number above 0, not {clip_norm!r}")
    ids, num_records = np.array(unit_ids(units), dtype=object), count_records(batch)
    if len(ids) != num_records:
        raise ValueError(f"units must hold one id a record: it has {len(ids)}, the batch {num_records}")
    model_loss = ModelLoss(model, loss)
    is_half = bool(num_records) and check_once(model_loss, batch)
    autocast, size = torch.is_autocast_enabled(model_loss.device.type), max(1, num_records)
    clipper = Clipper(
        model, loss, clip_norm=clip_norm, physical_batch_size=size, autocast=autocast, half_precision=is_half
    )
    return clipper.unflatten(clipper.sum(ids, lambda indices: select(batch, torch.from_numpy(indices))))


def _is_positive(value: float, kind: type) -> bool:
    return issubclass(type(value), kind) and bool(value > 0)


def _clipping_groups(
    names: Sequence[str], head: Collection[str], head_share: float | None
) -> tuple[list[int], list[float]]:
    """The group of each parameter, and each group's share of the squared clip norm."""
    if unknown := sorted(set(head) - set(names)):
        raise ValueError(f"head names parameters that are not trained: {', '.join(unknown)}")
    if head_share is None:
        return [0] * len(names), [1.0]
    if not 0 < head_share < 1:
        raise ValueError(f"head_share must be above 0 and below 1, not {head_share}")
    if not head:
        raise ValueError("head_share needs the names of the head's parameters in head")
    return [int(name in head) for name in names], [1 - head_share, head_share]

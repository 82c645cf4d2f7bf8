"""Try a model on a few records, and refuse it if private training would train another."""

from __future__ import annotations

import inspect
import pickle
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
import torch
from torch import Tensor, nn

from mixmin.privacy.clipping.coupling import REMEMBERED, Follower
from mixmin.privacy.clipping.dropout import DRAW_IN_THE_DATASET, WithoutDropout, generator_states
from mixmin.privacy.clipping.fallback import NoOnePass, is_out_of_memory
from mixmin.privacy.clipping.model_loss import Batch, Loss, ModelLoss, count_records, select
from mixmin.privacy.clipping.one_pass import add_in_one_pass
from mixmin.privacy.clipping.precision import full_precision
from mixmin.privacy.clipping.state import parameters_unchanged, refuse_batch_statistics
from mixmin.privacy.clipping.total import ClippedTotal
from mixmin.privacy.errors import PrivacyRefusal

_UNIT_SIZES = np.array([1, 2])
_FEWEST_FOLLOWED, _MOST_RECORDS = 5, 16
# Kernels round differently when a mask or the batch size sends them down another branch.
_TOLERANCE, _LOSS_FLOOR = 1e-3, 1e-5
# Of the whole norm: a gradient that is zero in theory, as for attention keys' bias, is all rounding error.
_NORM_FLOOR = 0.05

_CHECKED: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, float]] = weakref.WeakKeyDictionary()
_MOST_REMEMBERED = 256


@dataclass(frozen=True)
class ModelCheck:
    """The result for a model that passed."""

    obstacle: str | None
    """Why each unit takes a pass of its own, if it does."""
    half_precision: bool
    """Whether any operation on records is below single precision, even without autocast from outside."""


def check_model(model: nn.Module, loss: Loss, batch: Batch) -> ModelCheck:
    """Raise PrivacyRefusal, naming the layer, unless the model is fit for private training as it stands.

    It must keep its state, draw nothing but dropout, compute each record by itself, and give the same clipped
    sum on the fast path as by autograd. A model that passes is left as it was.
    """
    model_loss = ModelLoss(model, loss)
    with _trying(model_loss, batch) as records:
        rounding = _require_records_apart(model_loss, records)
    with _trying(model_loss, batch) as records:
        obstacle = _compare_with_autograd(model_loss, _repeated(records, int(_UNIT_SIZES.sum())), rounding)
    return ModelCheck(obstacle, rounding > torch.finfo(torch.float32).eps)


def check_once(model_loss: ModelLoss, batch: Batch) -> bool:
    """The refusals of `check_model`, and its `half_precision`, for a caller who comes at every step."""
    passed = _CHECKED.setdefault(model_loss.model, {})
    key = _identity(model_loss.loss), hash(tuple(layer.training for layer in model_loss.model.modules()))
    if key not in passed:
        with _trying(model_loss, batch) as records:
            rounding = _require_records_apart(model_loss, records)
        if len(passed) >= _MOST_REMEMBERED:
            passed.clear()
        passed[key] = rounding
    return passed[key] > torch.finfo(torch.float32).eps


def refuse_coupling(layer: str, how: str) -> PrivacyRefusal:
    return PrivacyRefusal(
        f"{layer} makes one record's output depend on another's ({how}). Each record is computed by itself, "
        "so this would not train what you wrote. In place of Cox's loss use hazards in discrete time or "
        "constant in pieces; of a pairwise or contrastive loss, pairs within one record or fixed public "
        "ones; of weights or statistics of the batch, declared or public ones; and of BatchNorm, GroupNorm "
        "or LayerNorm."
    )


@contextmanager
def _trying(model_loss: ModelLoss, batch: Batch) -> Iterator[Batch]:
    refuse_batch_statistics(model_loss.model)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        full_precision(model_loss.device),
        parameters_unchanged(model_loss.model),
    ):
        yield {name: value[:_MOST_RECORDS].to(model_loss.device) for name, value in batch.items()}


def _require_records_apart(model_loss: ModelLoss, records: Batch) -> float:
    """Returns the relative error of the coarsest operation."""
    rounding = _follow(model_loss, records, vary_labels=False)
    # Python may loop over the events, or read the share of positives. Other labels may also be out of range.
    if any(value[0].numel() == 1 for value in records.values()):
        try:
            _follow(model_loss, records, vary_labels=True)
        except Exception as error:
            if isinstance(error, PrivacyRefusal) or is_out_of_memory(error):
                raise
    return rounding


def _follow(model_loss: ModelLoss, records: Batch, *, vary_labels: bool) -> float:
    model, follower = model_loss.model, Follower(model_loss.model)

    def some(number: int) -> Batch:
        return with_varied_labels(records, number) if vary_labels else _repeated(records, number)

    def run(batch: Batch) -> tuple[Tensor, tuple[str, str] | None]:
        # The graph is of no use, unless the loss itself differentiates.
        with follower.following(batch):
            try:
                with torch.no_grad():
                    losses = WithoutDropout().forward(model_loss.losses, batch)
            except RuntimeError as error:
                if "require grad" not in str(error):
                    raise
                losses = WithoutDropout().forward(model_loss.losses, batch)
        return losses.detach(), follower.coupling_in(losses)

    with model_loss.isolated():
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        generators = _frozen_generators(model_loss.device)
        first, _ = run(some(1))
        primes = _primes_apart_from(follower.lengths)
        together, coupling = run(batch := some(next(primes)))
        if coupling:  # A length that follows from the data may be a multiple of one prime by chance.
            coupling = run(some(next(primes)))[1]
        last, again = (run(select(batch, [index]))[0] for index in (-2, 0))
        _require_same_buffers(model, buffers)
        if generators != _frozen_generators(model_loss.device):
            raise PrivacyRefusal(
                f"{follower.drawing or 'the model or the loss'} draws random numbers, so one unit would "
                f"change what the others get. {DRAW_IN_THE_DATASET}. A layer that draws only in training can "
                "be put in eval() mode"
            )

    def differ(one: Tensor, other: Tensor) -> bool:
        tolerance = max(_TOLERANCE, 8 * follower.rounding)
        return not torch.allclose(
            one, other, rtol=tolerance, atol=_LOSS_FLOOR + 8 * follower.rounding, equal_nan=True
        )

    if differ(first, again) or (coupling and coupling[1] == REMEMBERED):
        raise PrivacyRefusal(
            "the model or the loss gives a record another loss after other records, so one unit could change "
            "how others are computed. It must remember nothing of earlier batches, and have no generator of "
            "its own."
        )
    if coupling:
        raise refuse_coupling(coupling[0], f"through {coupling[1]}")
    if differ(torch.cat([first, last]), together[[0, -2]]):
        with model_loss.isolated():
            nudged, _ = run({name: _nudged(value) for name, value in batch.items()})
        if not differ(nudged, together):  # Otherwise rounding explains it.
            raise refuse_coupling(
                f"the loss, or the model ({type(model).__name__}),", "it differs in a batch"
            )
    return follower.rounding


def with_varied_labels(records: Batch, number: int) -> Batch:
    """So many records, in which each field of one number is 1 and 0 in turn."""
    batch, turns = _repeated(records, number), torch.arange(number) % 2 == 0
    return batch | {name: turns.to(one).view(one.shape) for name, one in batch.items() if one[0].numel() == 1}


def _nudged(values: Tensor) -> Tensor:
    """By some thirty roundings, in turn up and down."""
    if not values.is_floating_point():
        return values
    turns = torch.arange(values.numel(), device=values.device).view(values.shape) % 3 - 1
    return values * (1 + 2**-18 * turns).to(values.dtype)


def _repeated(records: Batch, number: int) -> Batch:
    return select(records, torch.arange(number) % count_records(records))


def _primes_apart_from(lengths: set[int]) -> Iterator[int]:
    for number in count(_FEWEST_FOLLOWED):
        if all(number % factor for factor in range(2, number)) and all(
            one % number for one in lengths if one
        ):
            yield number


def _frozen_generators(device: torch.device) -> bytes:
    return pickle.dumps(
        [one.tolist() if isinstance(one, Tensor) else one for one in generator_states(device)]
    )


def _require_same_buffers(model: nn.Module, before: dict[str, Tensor]) -> None:
    for name, buffer in model.named_buffers():
        now, then = buffer.to_dense(), before.get(name, buffer).to_dense()
        is_same = now.shape == then.shape and bool(((now == then) | (now.isnan() & then.isnan())).all())
        if name not in before or not is_same:
            raise PrivacyRefusal(
                f"the buffer {name} changes with the records, and would be released without noise. "
                "Keep its layer in eval() mode, or use one that keeps no statistics, such as GroupNorm."
            )


def _compare_with_autograd(model_loss: ModelLoss, batch: Batch, rounding: float) -> str | None:
    """Refuse a fast path that is wrong. Returns why it cannot be taken, if it cannot."""
    groups, plain = [0] * len(model_loss.parameters), WithoutDropout()
    owners = torch.from_numpy(np.repeat(np.arange(len(_UNIT_SIZES)), _UNIT_SIZES))
    with model_loss.isolated():
        # One forward pass for all units, as on the fast path, so that rounding flips no ReLU.
        losses = plain.forward(model_loss.losses, batch)
        if not losses.requires_grad:
            raise ValueError("the loss does not depend on any trained parameter")
        if not losses.isfinite().all():
            raise ValueError("the model cannot be checked: its loss on the given records is not finite")
        units = [
            model_loss.gradients(plain, losses, (owners == unit) / size, retain_graph=True)
            for unit, size in enumerate(_UNIT_SIZES.tolist())
        ]
    del losses

    # Every unit is clipped, so that a wrong norm shows as well as a wrong gradient.
    norms = [float(nn.utils.get_total_norm(unit.values())) for unit in units]
    clip_norm = min((norm for norm in norms if norm > 0), default=1.0) / 2
    expected, actual = (ClippedTotal(model_loss, groups, [clip_norm]) for _ in range(2))
    try:
        left_out = add_in_one_pass(model_loss, batch, _UNIT_SIZES, actual)
    except NoOnePass as obstacle:
        return str(obstacle)
    for unit, is_left_out in zip(units, left_out.tolist(), strict=True):
        if not is_left_out:
            expected.add_unit(unit)

    errors = {
        name: float((ours - theirs).norm() / (theirs.norm() + _NORM_FLOOR * clip_norm))
        for name, ours, theirs in zip(model_loss.names, actual.parts, expected.parts, strict=True)
    }
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] > max(_TOLERANCE, 8 * rounding):
        raise PrivacyRefusal(
            f"the clipped gradient of {worst} differs from autograd's by {errors[worst]:.1%}. Look for a "
            "hook on its gradient, or for a layer in which one record's gradient depends on another's."
        )
    return None


def _identity(loss: object) -> Hashable:
    """The same for a lambda, method or partial that is made anew for each call, from the same objects.

    It holds ids, since the objects may refer to the model.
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

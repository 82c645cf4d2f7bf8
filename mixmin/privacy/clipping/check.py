"""Try a model on made-up or public records, before it sees private ones."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from mixmin.privacy.clipping.fallback import NoOnePass
from mixmin.privacy.clipping.kernels import exact_products
from mixmin.privacy.clipping.mixing import find_mixing, is_repeatable
from mixmin.privacy.clipping.model_loss import Batch, Loss, ModelLoss, count_records, select
from mixmin.privacy.clipping.one_pass import add_in_one_pass
from mixmin.privacy.clipping.probe import REORDERS, Probe, run_probe
from mixmin.privacy.clipping.state import parameters_unchanged
from mixmin.privacy.clipping.total import ClippedTotal
from mixmin.privacy.errors import PrivacyRefusal

_UNIT_SIZES = np.array([1, 1, 2])
_MAX_RECORDS = 8
_TOLERANCE = 1e-3
# Of the whole norm: a gradient that is zero in theory, as for attention keys' bias, is all rounding error.
_NORM_FLOOR = 0.05


@dataclass(frozen=True)
class ModelCheck:
    """The result for a model that passed."""

    slow_parameters: tuple[str, ...]
    """Those with no fast rule. While one of them is trained, each unit takes a pass of its own."""


def check_model(model: nn.Module, loss: Loss, batch: Batch) -> ModelCheck:
    """Raise PrivacyRefusal, naming the layer, unless the model is fit for private training as it stands.

    It must keep its state, be deterministic in eval() mode, compute each record by itself, and give the same
    clipped sum on the fast path as by autograd. `batch` holds two or more different records, which must not
    be private. A model that passes is left as it was.
    """
    num_records = count_records(batch)
    if num_records < 2:
        raise ValueError("a model is checked on at least 2 different records")
    model_loss = ModelLoss(model, loss)
    with torch.inference_mode(False), torch.enable_grad(), exact_products(model_loss.device):
        batch = {name: value[:_MAX_RECORDS].to(model_loss.device) for name, value in batch.items()}
        few = select(batch, [index % num_records for index in range(_UNIT_SIZES.sum())])
        _require_fixed_state(model_loss, few)
        probe = run_probe(model_loss, few)
        layer = find_mixing(model_loss, batch)
        if layer is not None and probe.reorders:
            # A layer may reorder its rows, as experts do, in a model that will see one unit at a time.
            probe = probe.without_taps(model_loss, REORDERS)
            layer = find_mixing(model_loss, batch, reorders=True)
        if layer is not None:
            raise PrivacyRefusal(
                f"{layer} makes one record's output depend on another's, so clipping cannot bound what a "
                "unit contributes. Compute each record by itself, as GroupNorm and LayerNorm do."
            )
        slow = probe.uncovered or _compare_with_autograd(model_loss, probe, few)
    return ModelCheck(tuple(model_loss.names[index] for index in sorted(slow)))


def _require_fixed_state(model_loss: ModelLoss, batch: Batch) -> None:
    model = model_loss.model
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with parameters_unchanged(model), model_loss.dry_run():
        losses = model_loss.losses(batch)
        for name, buffer in model.named_buffers():
            if name not in before or not _same(before[name], buffer):
                raise PrivacyRefusal(
                    f"the buffer {name} changes with the records, and would be released without noise. "
                    "Keep its layer in eval() mode, or use one that keeps no statistics, such as GroupNorm."
                )
    if not losses.isfinite().all():
        raise ValueError("the model cannot be checked: its loss on the given records is not finite")
    if not model.training and not is_repeatable(model_loss, batch):
        raise PrivacyRefusal(
            "in eval() mode the model gives the same records another gradient each time, so one unit could "
            "change how others are computed. It must draw no random numbers (F.dropout needs "
            "training=self.training) and remember nothing of earlier batches."
        )


def _same(first: Tensor, second: Tensor) -> bool:
    first, second = first.to_dense(), second.to_dense()
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())


def _compare_with_autograd(model_loss: ModelLoss, probe: Probe, batch: Batch) -> Collection[int]:
    """Refuse a fast path that is wrong. Returns all parameters if it cannot be taken, and otherwise none."""
    groups = [0] * len(model_loss.parameters)
    with model_loss.dry_run():
        # One forward pass for all units, as on the fast path, so that rounding flips no ReLU.
        means = [part.mean() for part in model_loss.losses(batch).split(_UNIT_SIZES.tolist())]
        if not means[0].requires_grad:
            raise ValueError("the loss does not depend on any trained parameter")
        units = [model_loss.gradients(mean, retain_graph=True) for mean in means]

    # Every unit is clipped, so that a wrong norm shows as well as a wrong gradient.
    norms = [float(nn.utils.get_total_norm(unit.values())) for unit in units]
    clip_norm = min((norm for norm in norms if norm > 0), default=1.0) / 2
    expected, actual = (ClippedTotal(model_loss, groups, [clip_norm]) for _ in range(2))
    try:
        with model_loss.dry_run():
            left_out = add_in_one_pass(model_loss, probe, batch, _UNIT_SIZES, actual)
    except NoOnePass:
        return range(len(model_loss.parameters))
    for unit, is_left_out in zip(units, left_out.tolist(), strict=True):
        if not is_left_out:
            expected.add_unit(unit)

    tolerance = max(_TOLERANCE, 8 * model_loss.rounding)
    errors = {
        name: float((ours - theirs).norm() / (theirs.norm() + _NORM_FLOOR * clip_norm))
        for name, ours, theirs in zip(model_loss.names, actual.parts, expected.parts, strict=True)
    }
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] > tolerance:
        raise PrivacyRefusal(
            f"the clipped gradient of {worst} differs from autograd's by {errors[worst]:.1%}, so its norm "
            "cannot be trusted. Look for a hook on its gradient, or freeze it."
        )
    return ()

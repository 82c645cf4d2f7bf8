"""The calls and the optimizer steps that `speed` compares. All see the same records and use fused Adam."""

from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from experiments.benchmarks.speed_cases import Case
from mixmin.privacy.clipping import Batch, Clipper, clipped_gradient_sum
from mixmin.privacy.clipping.precision import autocast
from mixmin.privacy.dp_sgd import PrivateGradient, UnitExamples
from mixmin.privacy.keys import SecretKey, tag_units
from mixmin.privacy.mechanism import GaussianMechanism

Units = NDArray[np.intp]
Step = Callable[[Units], None]
"""One step on the first records of a case, given their units."""

_CLIP_NORM = 1.0
_NOISE_MULTIPLIER = 1.0


class _Alone:
    rank, size = 0, 1

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor


def plain_call(case: Case) -> Step:
    batch = case.load(np.arange(case.physical_batch_size))

    def call(_: Units) -> None:
        case.plain_loss(case.model, batch).sum().backward()
        case.model.zero_grad()

    return call


def our_call(case: Case) -> Step:
    batch = case.load(np.arange(case.physical_batch_size))

    def call(units: Units) -> None:
        first = units[: case.physical_batch_size]
        with autocast(case.device, enabled=case.autocast):
            clipped_gradient_sum(case.model, case.loss, batch, units=first, clip_norm=_CLIP_NORM)

    return call


def _adam(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam([one for one in model.parameters() if one.requires_grad], lr=1e-5, fused=True)


def plain(case: Case) -> Step:
    optimizer = _adam(case.model)

    def step(units: Units) -> None:
        for start in range(0, len(units), case.physical_batch_size):
            batch = case.load(np.arange(len(units))[start : start + case.physical_batch_size])
            (case.plain_loss(case.model, batch).sum() / len(units)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def ours(case: Case) -> Step:
    """What `finetune` runs, at a sampling rate of 1 so that every step has the same records."""
    model, optimizer = case.model, _adam(case.model)
    clipper = Clipper(
        model,
        case.loss,
        clip_norm=_CLIP_NORM,
        physical_batch_size=case.physical_batch_size,
        autocast=case.autocast,
    )
    mechanism = GaussianMechanism(_NOISE_MULTIPLIER, sample_rate=1, steps=1)

    def step(units: Units) -> None:
        tags = tag_units(map(str, range(units.max() + 1)))
        examples = UnitExamples(tags, units, lambda rows, _: case.load(rows))
        gradient = PrivateGradient(mechanism, SecretKey.generate(), examples, clipper, len(tags), _Alone())
        for name, part in clipper.unflatten(gradient(0)).items():
            model.get_parameter(name).grad = part
        optimizer.step()
        optimizer.zero_grad()

    return step


def _out_of_place_block(block: Any, features: Tensor) -> Any:
    branch = block.bn2(block.conv2(block.bn1(block.conv1(features)).relu()))
    if isinstance(block, Bottleneck):
        branch = block.bn3(block.conv3(branch.relu()))
    return (branch + (features if block.downsample is None else block.downsample(features))).relu()


def fit_for_opacus(model: nn.Module) -> nn.Module:
    """The same function, without the in-place operations that Opacus fails on."""
    for layer in model.modules():
        if isinstance(layer, nn.ReLU):
            layer.inplace = False
        elif isinstance(layer, BasicBlock | Bottleneck):
            layer.forward = MethodType(_out_of_place_block, layer)
    return model.train()


def _opacus_batches(case: Case, units: Units, optimizer: DPOptimizer) -> Iterator[Batch]:
    """Each physical batch, of units of one record. The optimizer is told to wait for the last."""
    for start in range(0, len(units), case.physical_batch_size):
        yield case.load(np.arange(start, start + case.physical_batch_size))
        optimizer.signal_skip_step(start + case.physical_batch_size < len(units))
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)


_OPACUS_SETTINGS = {"noise_multiplier": _NOISE_MULTIPLIER, "max_grad_norm": _CLIP_NORM}


def opacus_hooks(case: Case) -> Step:
    model = GradSampleModule(fit_for_opacus(case.model), loss_reduction="sum")
    optimizer = DPOptimizer(_adam(model), expected_batch_size=None, loss_reduction="sum", **_OPACUS_SETTINGS)

    def step(units: Units) -> None:
        for batch in _opacus_batches(case, units, optimizer):
            case.plain_loss(model, batch).sum().backward()

    return step


def opacus_ghost(case: Case) -> Step:
    wrap = partial(GradSampleModuleFastGradientClipping, loss_reduction="sum", max_grad_norm=_CLIP_NORM)
    model = wrap(fit_for_opacus(case.model))
    optimizer = DPOptimizerFastGradientClipping(
        _adam(model), expected_batch_size=None, loss_reduction="sum", **_OPACUS_SETTINGS
    )

    def step(units: Units) -> None:
        for batch in _opacus_batches(case, units, optimizer):
            DPTensorFastGradientClipping(model, optimizer, case.plain_loss(model, batch), "sum").backward()

    return step


CALLS = {"plain": plain_call, "ours": our_call}
STEPS = {method.__name__: method for method in (plain, ours, opacus_hooks, opacus_ghost)}

"""The ways to take one optimizer step that `speed` compares. All see the same records and use fused Adam."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import MethodType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from timm.models.resnet import BasicBlock
from torch import Tensor, nn

from experiments.benchmarks.speed_cases import IMAGE_SIZE, NUM_CLASSES, Case
from mixmin.data.disk_array import DiskArray
from mixmin.privacy.clipping import Batch, Clipper
from mixmin.privacy.clipping.batches import pack_units
from mixmin.privacy.dp_sgd import PrivateGradient, UnitExamples
from mixmin.privacy.keys import SecretKey, tag_units
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.training.ranks import Ranks

Units = NDArray[np.intp]
Step = Callable[[Units], None]
"""One step on the first records of a case, given their units."""

_CLIP_NORM = 1.0
_NOISE_MULTIPLIER = 1.0
_RECORDS_ON_DISK = 4096


def _adam(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)


def plain(case: Case) -> Step:
    optimizer = _adam(case.model)

    def step(units: Units) -> None:
        for start in range(0, len(units), case.physical_batch_size):
            batch = case.load(np.arange(len(units))[start : start + case.physical_batch_size])
            (case.loss(case.model, batch).sum() / len(units)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def ours(case: Case) -> Step:
    """What `finetune` runs, at a sampling rate of 1 so that every step has the same records."""
    model, optimizer, ranks = case.model.eval(), _adam(case.model), Ranks(torch.device("cpu"))
    clipper = Clipper(model, case.loss, clip_norm=_CLIP_NORM, physical_batch_size=case.physical_batch_size)
    mechanism = GaussianMechanism(_NOISE_MULTIPLIER, sample_rate=1, steps=1)

    def step(units: Units) -> None:
        tags = tag_units(map(str, range(units.max() + 1)))
        examples = UnitExamples(tags, units, lambda rows, _: case.load(rows))
        gradient = PrivateGradient(mechanism, SecretKey.generate(), examples, clipper, len(tags), ranks)
        for name, part in clipper.unflatten(gradient(0)).items():
            model.get_parameter(name).grad = part
        optimizer.step()
        optimizer.zero_grad()

    return step


def ours_from_disk(case: Case) -> Step:
    """The images are bytes in a `DiskArray`, scattered, and dropped from the page cache before each step."""
    scratch, random = TemporaryDirectory(), np.random.default_rng(0)
    shape = (256, 3, IMAGE_SIZE, IMAGE_SIZE)
    blocks = (random.integers(256, size=shape, dtype=np.uint8) for _ in range(_RECORDS_ON_DISK // shape[0]))
    DiskArray.write(Path(scratch.name), blocks)
    images, order = DiskArray(Path(scratch.name)), random.permutation(_RECORDS_ON_DISK)

    def load(positions: Units) -> Batch:
        inputs = torch.from_numpy(images[order[positions]]).float().sub_(128).div_(64)
        return {"inputs": inputs, "labels": torch.from_numpy(positions % NUM_CLASSES)}

    private_step = ours(replace(case, load=load))

    def step(units: Units) -> None:
        for path in Path(scratch.name).iterdir():
            with path.open("rb") as file:
                os.fdatasync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        private_step(units)

    return step


def _out_of_place_block(block: Any, features: Tensor) -> Any:
    branch = block.bn2(block.conv2(block.bn1(block.conv1(features)).relu()))
    return (branch + (features if block.downsample is None else block.downsample(features))).relu()


def fit_for_opacus(model: nn.Module) -> nn.Module:
    """The same function, without the in-place operations that Opacus fails on."""
    for layer in model.modules():
        if isinstance(layer, nn.ReLU):
            layer.inplace = False
        elif isinstance(layer, BasicBlock):
            layer.forward = MethodType(_out_of_place_block, layer)
    return model.train()


def _opacus_batches(case: Case, units: Units, optimizer: DPOptimizer) -> Iterator[tuple[Batch, Tensor]]:
    """Each physical batch and its units' sizes. The optimizer is told to wait for the last."""
    packs = pack_units(units, case.physical_batch_size)
    for pack in packs:
        yield case.load(np.concatenate(pack.batches)), torch.from_numpy(pack.sizes)
        optimizer.signal_skip_step(pack is not packs[-1])
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)


_OPACUS_SETTINGS = {"noise_multiplier": _NOISE_MULTIPLIER, "max_grad_norm": _CLIP_NORM}


def opacus_hooks(case: Case) -> Step:
    """Opacus clips records, so for larger units its per-record gradients are averaged first."""
    model = GradSampleModule(fit_for_opacus(case.model), loss_reduction="sum")
    optimizer = DPOptimizer(_adam(model), expected_batch_size=None, loss_reduction="sum", **_OPACUS_SETTINGS)

    def step(units: Units) -> None:
        for batch, sizes in _opacus_batches(case, units, optimizer):
            (case.loss(model, batch) / sizes.repeat_interleave(sizes)).sum().backward()
            if sizes.max() > 1:
                members = torch.eye(len(sizes)).repeat_interleave(sizes, dim=1)
                for parameter in model.parameters():
                    parameter.grad_sample = torch.tensordot(members, parameter.grad_sample, 1)

    return step


def opacus_ghost(case: Case) -> Step:
    wrap = partial(GradSampleModuleFastGradientClipping, loss_reduction="sum", max_grad_norm=_CLIP_NORM)
    model = wrap(fit_for_opacus(case.model))
    optimizer = DPOptimizerFastGradientClipping(
        _adam(model), expected_batch_size=None, loss_reduction="sum", **_OPACUS_SETTINGS
    )

    def step(units: Units) -> None:
        for batch, sizes in _opacus_batches(case, units, optimizer):
            if sizes.max() > 1:
                raise NotImplementedError("Ghost clipping gives the norms of records, not of larger units")
            DPTensorFastGradientClipping(model, optimizer, case.loss(model, batch), "sum").backward()

    return step


METHODS: dict[str, Callable[[Case], Step]] = {
    method.__name__: method for method in (plain, ours, ours_from_disk, opacus_hooks, opacus_ghost)
}

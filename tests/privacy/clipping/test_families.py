"""Every family of backbone takes the fast path, and gets the loop's result there."""

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn

from experiments.benchmarks.speed_steps import fit_for_opacus
from mixmin.privacy.clipping import Clipper, check_model, clipped_gradient_sum
from tests.privacy.clipping import reference
from tests.privacy.clipping.families import FAMILIES, UNITS, build

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", FAMILIES)
def test_one_pass_equals_the_loop(family):
    model, loss, batch = build(family)
    assert check_model(model, loss, batch).obstacle is None
    assert reference.assert_exact(model, loss, batch, UNITS) == [len(UNITS)]


@pytest.mark.parametrize("family", ["resnet18_group_norm", "gpt2"])
@pytest.mark.parametrize("physical_batch_size", [1, 2, 5])
def test_the_physical_batch_size_does_not_change_the_sum(family, physical_batch_size):
    model, loss, batch = build(family)
    clip_norm, expected = reference.median_clipped_sum(model, loss, batch, UNITS)
    clipper = Clipper(model, loss, clip_norm=clip_norm, physical_batch_size=physical_batch_size)
    assert reference.relative_error(clipper.sum(np.array(UNITS), reference.loader(batch)), expected) < 1e-4


@pytest.mark.parametrize("family", ["resnet18", "convnext", "efficientnet"])
def test_channels_last_models(family):
    model, loss, batch = build(family)
    clip_norm, expected = reference.median_clipped_sum(model, loss, batch, UNITS)
    model.to(memory_format=torch.channels_last)
    actual = clipped_gradient_sum(model, loss, batch, units=UNITS, clip_norm=clip_norm)
    assert reference.relative_error(reference.flatten(actual), expected) < 1e-4


@pytest.mark.parametrize("family", ["resnet18_group_norm", "vit", "gpt2"])
def test_autocast_sums_in_single_precision(family):
    model, loss, batch = build(family)
    clip_norm, expected = reference.median_clipped_sum(model, loss, batch, UNITS)
    clipper = Clipper(model, loss, clip_norm=clip_norm, physical_batch_size=8, autocast=True)
    clipper.sum(np.array(UNITS), reference.loader(batch))
    with reference.forward_passes(model) as passes:
        actual = clipper.sum(np.array(UNITS), reference.loader(batch))
    assert passes == [len(UNITS)]
    assert actual.dtype == torch.float32
    assert 1e-4 < reference.relative_error(actual, expected) < 0.25


def as_opacus_needs(model):
    """Opacus has no answer to in-place sums or shared positions, and misreads channels-last inputs."""
    for layer in fit_for_opacus(model).modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        elif isinstance(layer, nn.Dropout):
            layer.p = 0
    for name, layer in model.named_modules():
        if name.endswith("wpe"):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].expand(len(UNITS), -1))
    return GradSampleModule(model, loss_reduction="sum")


@pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:There is a performance drop")
@pytest.mark.parametrize(
    "family",
    [
        *["resnet9", "resnet18_group_norm", "convnext", "vit", "dinov2_transformers"],
        *["gpt2", "llama", "llama_tied", "lora_gpt2", "lora_vit"],
    ],
)
def test_equals_opacus(family):
    model, loss, batch = build(family)
    records = range(len(UNITS))
    clip_norm, _ = reference.median_clipped_sum(model, loss, batch, records)
    actual = clipped_gradient_sum(model, loss, batch, units=records, clip_norm=clip_norm)

    wrapped = as_opacus_needs(model)
    settings = {"noise_multiplier": 0, "expected_batch_size": None, "loss_reduction": "sum"}
    optimizer = DPOptimizer(torch.optim.SGD(model.parameters()), max_grad_norm=clip_norm, **settings)
    loss(wrapped, batch).sum().backward()
    optimizer.pre_step()
    expected = reference.flatten({name: model.get_parameter(name).grad for name in actual})
    assert reference.relative_error(reference.flatten(actual), expected) < 1e-4

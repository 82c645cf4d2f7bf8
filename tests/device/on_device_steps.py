"""A private step on an accelerator. `test_device` runs this file in a process of its own."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from mixmin.privacy.clipping import Clipper, check_model
from mixmin.privacy.dp_sgd import PrivateGradient, UnitExamples
from mixmin.privacy.keys import SecretKey, tag_units
from mixmin.privacy.mechanism import GaussianMechanism
from tests.device.accelerator import DEVICE, host_waits
from tests.privacy.clipping import families, oddities, reference


def oddity(name):
    model, batch = oddities.build((oddities.FAST | oddities.SLOW)[name], len(families.UNITS))
    return model.eval(), oddities.loss, batch


def picks_rows(shift):
    def function(m, x):
        rows = (torch.arange(len(x), device=x.device) + shift(x)) % len(x)
        return m.second(m.first(x)[rows])

    model = oddities.Oddity(function)
    return model.eval(), oddities.loss, {"x": torch.randn(len(families.UNITS), 6, 6)}


def convolutions():
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 4, 3, groups=4),
        nn.Conv2d(4, 40, 3),
    ]
    model = nn.Sequential(*layers, nn.GroupNorm(2, 40), nn.Flatten(), nn.Linear(160, families.NUM_CLASSES))
    return families.images(model.eval(), (3, 8, 8))


CASES = {
    "convolutions": convolutions,
    "tied_embedding": lambda: oddity("tied_embedding"),
    "checkpointed_attention": lambda: oddity("checkpointed_attention"),
    "transposed_convolution": lambda: oddity("transposed_convolution"),
    "picks_rows": lambda: picks_rows(lambda x: 0),
    "without_a_rule": lambda: oddity("einsum"),
    "unit_by_unit": lambda: oddity("own_function"),
}
if DEVICE.type == "cuda":  # Too slow on the played device.
    CASES |= {name: lambda name=name: families.build(name) for name in families.FAMILIES}


def private_gradient(model, loss, batch, units, clip_norm, physical_batch_size):
    ids, owners = np.unique(units, return_inverse=True)
    load = reference.loader(batch)
    examples = UnitExamples(
        tag_units(map(str, ids)), owners, lambda rows, _: load(rows % len(families.UNITS))
    )
    clipper = Clipper(model, loss, clip_norm=clip_norm, physical_batch_size=physical_batch_size)
    mechanism = GaussianMechanism(1e-3, sample_rate=1, steps=2)
    return PrivateGradient(mechanism, SecretKey.insecure(0), examples, clipper, 1, reference.Alone())


@pytest.mark.parametrize("name", CASES)
def test_a_step_equals_the_loop_with_the_same_noise_as_on_the_cpu(name):
    model, loss, batch = CASES[name]()
    clip_norm, expected = reference.median_clipped_sum(model, loss, batch, families.UNITS)
    gradient = private_gradient(model.to(DEVICE), loss, batch, families.UNITS, clip_norm, 5)
    actual = gradient(1)
    assert actual.device == DEVICE
    noisy = gradient.mechanism.add_noise(expected.float().numpy(), clip_norm, SecretKey.insecure(0), 1)
    assert reference.relative_error(actual.cpu(), torch.from_numpy(noisy)) < 1e-4


@pytest.mark.parametrize("name", ["convolutions", "tied_embedding", "without_a_rule", "unit_by_unit"])
@pytest.mark.parametrize("units", [[0, 1], [0, 1, 2, 3, 3, 4, 4, 5, 5, 5, *[6] * 9]], ids=["one", "six"])
def test_the_host_waits_four_times_a_step_whatever_the_number_of_physical_batches(name, units):
    model, loss, batch = CASES[name]()
    gradient = private_gradient(model.to(DEVICE), loss, batch, units, 1, 4)
    gradient(0)
    with host_waits() as waits:
        gradient(1)
    assert 1 <= len(waits) <= 4, waits


@pytest.mark.parametrize("scale", [torch.nan, 1e25])
def test_a_unit_that_is_left_out_of_the_pass_costs_no_further_wait(scale):
    torch.manual_seed(0)
    model, loss, batch = families.images(nn.Sequential(nn.Linear(90, 80), nn.Linear(80, 3)), (90,))
    batch["x"][3] *= scale
    rows = reference.unit_gradients(model, loss, batch, families.UNITS)
    expected = reference.clip_and_sum(rows[rows.isfinite().all(1)], 1)
    clipper = Clipper(model.to(DEVICE), loss, clip_norm=1, physical_batch_size=4)
    clipper.dry_run({name: value[:3] for name, value in batch.items()})
    with host_waits() as waits:
        actual = clipper.sum(np.array(families.UNITS), reference.loader(batch))
    assert len(waits) == 2, waits
    assert reference.relative_error(actual.cpu(), expected) < 1e-4


def test_rows_that_only_a_later_batch_reorders_are_not_taken_for_the_records():
    torch.manual_seed(0)
    model, loss, batch = picks_rows(lambda x: (x.max() > 50).long())
    clipper = Clipper(copy.deepcopy(model).to(DEVICE), loss, clip_norm=0.01, physical_batch_size=8)
    clipper.dry_run(batch)
    batch["x"][0, 0, 0] = 100
    expected = reference.clip_and_sum(reference.unit_gradients(model, loss, batch, range(8)), 0.01)
    actual = clipper.sum(np.arange(8), reference.loader(batch))
    assert reference.relative_error(actual.cpu(), expected) < 1e-4


@pytest.mark.parametrize("autocast", [False, True][: 1 + (DEVICE.type == "cuda")])
def test_a_unit_with_zero_gradient_moves_nothing(autocast):
    model, loss, batch = families.build("resnet9") if DEVICE.type == "cuda" else convolutions()
    moved, shapes = reference.moved_by_an_idle_unit(model.to(DEVICE), loss, batch, autocast=autocast)
    assert shapes == {4}
    assert moved < 1e-5


@pytest.mark.skipif(DEVICE.type != "cuda", reason="the played device has no autocast")
@pytest.mark.parametrize("family", ["resnet50", "convnext", "vit", "gpt2", "llama_tied", "lora_gpt2"])
def test_bf16_is_near_the_loop(family):
    model, loss, batch = families.build(family)
    clip_norm, expected = reference.median_clipped_sum(model, loss, batch, families.UNITS)
    clipper = Clipper(model.to(DEVICE), loss, clip_norm=clip_norm, physical_batch_size=8, autocast=True)
    actual = clipper.sum(np.array(families.UNITS), reference.loader(batch))
    assert actual.dtype == torch.float32
    assert reference.relative_error(actual.cpu(), expected) < 0.25


def test_a_model_is_checked_on_the_device():
    model, loss, batch = convolutions()
    assert check_model(model.to(DEVICE), loss, batch).obstacle is None


def test_the_device_is_strict_and_its_waits_are_seen():
    there = torch.ones(2, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(2)
    with pytest.raises((TypeError, RuntimeError), match="numpy"):
        there.numpy()
    with host_waits() as waits:
        there.sum().item(), there.cpu(), there.nonzero(), torch.ones(2).to(DEVICE)
    assert len(waits) == 4

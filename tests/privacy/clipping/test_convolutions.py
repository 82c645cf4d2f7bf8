"""Convolutions of random geometry, on each of the routes by which their gradients are taken."""

import os
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn

from mixmin import clipped_gradient_sum
from mixmin.privacy.clipping import Clipper, convolution
from mixmin.training.plain import PlainGradient
from mixmin.training.ranks import Ranks
from tests.privacy.clipping import reference
from tests.privacy.clipping.oddities import loss

UNITS = [0, 1, 1, 2, 3, 3]
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize(
    ("inputs", "outputs", "groups"),
    [(3, 4, 1), (24, 32, 1), (4, 6, 2), (4, 4, 4), (3, 6, 3)],
    ids=["narrow", "wide", "grouped", "depthwise", "multiplied"],
)
def test_random_geometry(inputs, outputs, groups, dims, seed):
    random = np.random.default_rng([seed, dims, inputs])
    kernel, stride, dilation, padding = random.integers([1, 1, 1, 0], [4, 4, 3, 3], (dims, 4)).T.tolist()
    if seed % 3 == 2:
        stride, padding = 1, "same"
    torch.manual_seed(seed)
    layer = getattr(nn, f"Conv{dims}d")(inputs, outputs, kernel, stride, padding, dilation, groups)
    x = torch.randn(len(UNITS), *random.integers(5, 8, dims), inputs).movedim(-1, 1)
    batch = {"x": x if seed % 2 else x.contiguous()}
    assert reference.assert_exact(layer, loss, batch, UNITS) == [len(UNITS)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(3, 4, 1), (32, 24, 1), (4, 6, 2), (4, 4, 4)])
def test_transposed_of_random_geometry(inputs, outputs, groups, dims, seed):
    random = np.random.default_rng([seed, dims, inputs])
    kernel, stride, dilation, padding = random.integers([1, 1, 1, 0], [4, 3, 4, 2], (dims, 4)).T.tolist()
    extra = random.integers(np.maximum(stride, dilation)).tolist()
    torch.manual_seed(seed)
    kind = getattr(nn, f"ConvTranspose{dims}d")
    layer = kind(inputs, outputs, kernel, stride, padding, extra, groups, dilation=dilation)
    batch = {"x": torch.randn(len(UNITS), inputs, *random.integers(3, 5, dims))}
    assert reference.assert_exact(layer, loss, batch, UNITS) == [len(UNITS)]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("size", "groups"), [(20, 8), (50, 1), (130, 1)])
def test_large_images(size, groups, memory_format):
    torch.manual_seed(0)
    batch = {"x": torch.randn(len(UNITS), 8, size, size).contiguous(memory_format=memory_format)}
    layer = nn.Conv2d(8, 8, 3, padding=1, groups=groups)
    assert reference.assert_exact(layer, loss, batch, UNITS) == [len(UNITS)]


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("pixels", [64, 1000], ids=["in factors", "formed"])
def test_layers_that_suit_the_processors_own_kernels(pixels, kind, dims):
    torch.manual_seed(0)
    channels = {1: 128, 2: 64, 3: 32}[dims]
    layer = getattr(nn, f"{kind}{dims}d")(channels, 2 * channels, 3, padding=1)
    batch = {"x": torch.randn(4, channels, *[round(pixels ** (1 / dims))] * dims)}
    assert reference.assert_exact(layer, loss, batch, range(4)) == [4]

    others = clipped_gradient_sum(layer, loss, {"x": batch["x"][:3]}, units=range(3), clip_norm=1.0)
    batch["x"][3] = torch.nan
    torch.testing.assert_close(
        clipped_gradient_sum(layer, loss, batch, units=range(4), clip_norm=1.0), others
    )


@pytest.mark.parametrize("other", ["not finite", "large"])
def test_another_unit_does_not_choose_the_kernel_of_the_sum(other, monkeypatch):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(64, 128, 3, padding=1), torch.randn(12, 64, 8, 8)
    units, counted = (np.minimum(np.arange(12), 4), 12) if other == "large" else (np.arange(12), 11)
    x[counted:] = torch.nan
    clip_norm, expected = reference.median_clipped_sum(layer, loss, {"x": x[:counted]}, units[:counted])
    monkeypatch.setattr(
        convolution, "convolution_backward", kernel := Mock(wraps=convolution.convolution_backward)
    )
    actual = clipped_gradient_sum(layer, loss, {"x": x}, units=units, clip_norm=clip_norm)
    assert reference.relative_error(reference.flatten(actual), expected) < 1e-4
    kernel.assert_called_once()


def strided_pointwise_layers():
    torch.manual_seed(0)
    for inputs in 7, 12:
        for size in 4, 32, 128:
            layer, batch = nn.Conv2d(inputs, 600, 1, stride=2), {"x": torch.randn(size, inputs, 8, 8)}
            reference.assert_exact(layer, loss, batch, range(size))

    def with_channels_last(layer, batch):
        return loss(layer, {"x": batch["x"].contiguous(memory_format=torch.channels_last)})

    layer, batch = nn.Conv2d(3, 48, 1, stride=2), {"x": torch.randn(8, 3, 112, 112)}
    for units in np.arange(8) // 2, np.zeros(8, int):  # One pass, and autograd.
        expected = reference.clip_and_sum(reference.unit_gradients(layer, loss, batch, units), 1e-3)
        actual = clipped_gradient_sum(layer, with_channels_last, batch, units=units, clip_norm=1e-3)
        assert reference.relative_error(reference.flatten(actual), expected) < 1e-4
    public = PlainGradient(layer, with_channels_last, lambda *_: batch, 8, Ranks(torch.device("cpu")))(0)
    assert reference.relative_error(public / public.norm(), expected / 1e-3) < 1e-4


def test_few_channels_with_the_kernels_of_an_older_processor():
    """With AVX2 and two threads, oneDNN's weight gradient of these layers is wrong with channels last."""
    code = f"import {__name__} as tests; tests.strided_pointwise_layers()"
    settings = {"ONEDNN_MAX_CPU_ISA": "AVX2", "OMP_NUM_THREADS": "2"}
    assert (
        subprocess.run([sys.executable, "-c", code], env=os.environ | settings, timeout=300).returncode == 0
    )


def shorter_than_its_kernel(dims):
    """Shapes for which oneDNN's bf16 weight gradient, with AVX-512, holds memory that it never wrote."""
    torch.manual_seed(0)
    layer = getattr(nn, f"Conv{dims}d")(32, 32, 3, stride={1: 2, 3: 1}[dims], padding=1)
    return layer, {"x": torch.randn(32, 32, *{1: [1], 3: [2, 4, 4]}[dims])}


@pytest.mark.parametrize("dims", [1, 3])
@pytest.mark.parametrize("held_in_bf16", [False, True], ids=["autocast", "held in bf16"])
@pytest.mark.parametrize("one_pass", [True, False], ids=["one pass", "autograd"])
def test_bf16_is_near_fp32_on_an_input_shorter_than_the_kernel(one_pass, held_in_bf16, dims):
    layer, batch = shorter_than_its_kernel(dims)
    units = np.arange(32) // 8
    clip_norm, expected = reference.median_clipped_sum(layer, loss, batch, units)
    if held_in_bf16:
        layer, batch = layer.bfloat16(), {"x": batch["x"].bfloat16()}
    if not one_pass:
        layer.weight.register_hook(lambda gradient: gradient)
    clipper = Clipper(layer, loss, clip_norm=clip_norm, physical_batch_size=32, autocast=not held_in_bf16)
    assert reference.relative_error(clipper.sum(units, reference.loader(batch)), expected) < 0.03


@pytest.mark.parametrize("dims", [1, 3])
def test_so_is_the_gradient_on_public_data(dims):
    layer, batch = shorter_than_its_kernel(dims)
    expected = reference.clip_and_sum(reference.unit_gradients(layer, loss, batch, [0] * 32), 1.0)
    ranks = Ranks(torch.device("cpu"), autocast=True)
    actual = PlainGradient(layer, loss, lambda *_: batch, 32, ranks)(0)
    assert reference.relative_error(actual, expected) < 0.03

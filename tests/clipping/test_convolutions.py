"""Convolutions of random geometry, on each of the routes by which their gradients are taken."""

import numpy as np
import pytest
import torch
from torch import nn

from mixmin import clipped_gradient_sum
from tests.clipping import reference
from tests.clipping.oddities import loss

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

"""One unit moves the sum by at most the clip norm, whatever its records hold."""

import numpy as np
import pytest
import torch
from torch import nn

from mixmin.privacy.clipping import Clipper, clipped_gradient_sum
from tests.privacy.clipping import families, reference

HOSTILE = {
    "large": lambda x: 1e4 * x,
    "squares_overflow": lambda x: 1e25 * x,
    "largest": lambda x: torch.finfo(x.dtype).max * x.sign(),
    "all_alike": lambda x: 1e3 * torch.ones_like(x),
    "tiny": lambda x: 1e-40 * x,
    "one_nan": lambda x: x.index_fill(0, torch.tensor([17]), torch.nan),
    "all_nan": lambda x: torch.nan * x,
    "infinite": lambda x: torch.inf * x,
}
NOT_FINITE = ["one_nan", "all_nan", "infinite"]


def perceptron():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(200, 150), nn.GELU(), nn.Linear(150, families.NUM_CLASSES))
    return families.images(model, (200,))


def with_hostile_unit(batch, units, kind):
    """50 records more, spread among the others and at the front."""
    hostile = {"x": HOSTILE[kind](torch.randn(50, *batch["x"].shape[1:])), "y": torch.arange(50) % 3}
    order = np.argsort(np.r_[np.arange(50), 5 + 5 * np.arange(len(units))], kind="stable")
    joined = {name: torch.cat([hostile[name], value])[order] for name, value in batch.items()}
    return joined, np.r_[np.full(50, -99), units][order], hostile


@pytest.mark.parametrize("kind", HOSTILE)
@pytest.mark.parametrize("physical_batch_size", [16, 64])
@pytest.mark.parametrize("family", ["perceptron", "resnet18", "vit"])
def test_fifty_hostile_records_move_the_sum_by_the_clip_norm_at_most(family, physical_batch_size, kind):
    model, loss, batch = perceptron() if family == "perceptron" else families.build(family)
    clip_norm, without = reference.median_clipped_sum(model, loss, batch, families.UNITS)
    joined, units, _ = with_hostile_unit(batch, families.UNITS, kind)
    clipper = Clipper(model, loss, clip_norm=clip_norm, physical_batch_size=physical_batch_size)
    moved = (clipper.sum(units, reference.loader(joined)) - without).norm()
    assert moved <= clip_norm * (1e-4 if kind in NOT_FINITE else 1 + 1e-4)


@pytest.mark.parametrize("kind", ["large", "squares_overflow", "all_alike", "tiny"])
def test_the_other_units_contribute_what_they_did(kind):
    model, loss, batch = perceptron()
    joined, units, hostile = with_hostile_unit(batch, families.UNITS, kind)
    rows = [
        reference.unit_gradients(model, loss, *case)
        for case in [(batch, families.UNITS), (hostile, [0] * 50)]
    ]
    actual = clipped_gradient_sum(model, loss, joined, units=units, clip_norm=1)
    assert (
        reference.relative_error(reference.flatten(actual), reference.clip_and_sum(torch.cat(rows), 1)) < 1e-4
    )


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("family", ["resnet18_group_norm", "convnext", "efficientnet"])
def test_a_bad_record_costs_its_neighbours_nothing(family, value):
    model, loss, batch = families.build(family)
    units = np.array(families.UNITS)
    clip_norm, without = reference.median_clipped_sum(
        model, loss, reference.loader(batch)(units != 40), units[units != 40]
    )
    clipped_gradient_sum(model, loss, batch, units=units, clip_norm=clip_norm)
    batch["x"][units == 40] *= value
    with reference.forward_passes(model) as passes:
        actual = clipped_gradient_sum(model, loss, batch, units=units, clip_norm=clip_norm)
    assert passes in ([len(units), 1], [len(units)])
    assert (reference.flatten(actual) - without).norm() <= clip_norm * (1 + 1e-4 if value == 1e30 else 1e-4)


def inner_product(model, batch):
    """The gradient of a record is the sum over its tokens of `towards` ⊗ `x`."""
    return (model(batch["x"]) * batch["towards"]).flatten(1).sum(1)


@pytest.mark.parametrize("scale", [1, 3, 10, 30, 1e2, 1e3, 1e4, 1e6, 1e10])
@pytest.mark.parametrize(("tokens", "width"), [(2, 256), (70, 256), (260, 1200)])
def test_terms_that_cancel_cannot_hide_a_gradient(tokens, width, scale):
    """Large terms that nearly cancel leave a Gram norm of pure rounding error, which may be zero."""
    torch.manual_seed(0)
    model = nn.Linear(width, width, bias=False)
    x = scale * torch.rand(1, 1, width) + torch.randn(2, tokens, width)
    signs = torch.tensor([1.0, -1.0]).repeat(tokens // 2)[:, None]
    batch = {"x": x, "towards": signs * torch.rand(2, 1, width)}
    batch["towards"][1] = 0
    moved = clipped_gradient_sum(model, inner_product, batch, units=[0, 1], clip_norm=0.5)["weight"].double()
    assert moved.norm() <= 0.5 * (1 + 1e-5)
    if scale <= 1e4:
        assert moved.norm() >= 0.5 * (1 - 1e-4)


def test_a_huge_factor_times_a_tiny_one_is_seen():
    torch.manual_seed(0)
    model = nn.Linear(64, 64, bias=False)
    batch = {"x": torch.randn(2, 2, 64), "towards": torch.randn(2, 2, 64)}
    batch["x"][0] *= 1e-24
    batch["towards"][0] *= 1e18
    clipper = Clipper(model, inner_product, clip_norm=1e-7, physical_batch_size=2)
    expected = reference.clip_and_sum(reference.unit_gradients(model, inner_product, batch, [0, 1]), 1e-7)
    assert reference.relative_error(clipper.sum(np.arange(2), reference.loader(batch)), expected) < 1e-4


def test_long_sequences_stay_on_the_fast_path():
    torch.manual_seed(0)
    batch = {"x": torch.randn(2, 280, 1200), "towards": torch.randn(2, 280, 1200)}
    assert reference.assert_exact(nn.Linear(1200, 1200), inner_product, batch, [0, 1]) == [2]


@pytest.mark.parametrize("physical_batch_size", [1, 8])
def test_the_bound_is_exact_under_autocast(physical_batch_size):
    model, loss, batch = perceptron()
    clipper = Clipper(model, loss, clip_norm=0.01, physical_batch_size=physical_batch_size, autocast=True)
    units = np.array([0, 0, 1, 1, 2, 3, 3, 3])
    clipper.sum(units, reference.loader(batch))
    batch["x"][2:] = torch.nan
    moved = clipper.sum(units, reference.loader(batch)).double().norm()
    assert moved == pytest.approx(0.01, rel=1e-5)


@pytest.mark.parametrize("family", ["perceptron", "resnet9"])
def test_a_unit_with_zero_gradient_moves_nothing_under_autocast(family):
    case = perceptron() if family == "perceptron" else families.build(family)
    moved, batch_sizes = reference.moved_by_an_idle_unit(*case, autocast=True)
    assert batch_sizes == {4}
    assert moved < 1e-5


@pytest.mark.parametrize("count", [4, 32])
def test_a_record_that_is_not_finite_moves_nothing_though_it_is_the_first(count):
    def total(x):
        model, _, _ = perceptron()
        clipper = Clipper(
            model, lambda m, b: m(b["x"])[:, 0], clip_norm=1, physical_batch_size=32, autocast=True
        )
        return clipper.sum(np.arange(len(x)), reference.loader({"x": x}))

    x = torch.randn(count, 200, generator=torch.Generator().manual_seed(1))
    x[0] = torch.nan
    assert (total(x) - total(x[1:])).norm() < 1e-5


@pytest.mark.parametrize("physical_batch_size", [1, 8])
def test_the_head_and_the_rest_are_clipped_to_their_shares(physical_batch_size):
    model, loss, batch = perceptron()
    rows = reference.unit_gradients(model, loss, batch, families.UNITS)
    body, head = rows.tensor_split([201 * 150], dim=1)
    clip_norm = float(rows.norm(dim=1).median())
    limits = 0.8**0.5 * clip_norm, 0.2**0.5 * clip_norm
    expected = torch.cat([reference.clip_and_sum(*pair) for pair in zip((body, head), limits, strict=True)])
    settings = {"physical_batch_size": physical_batch_size, "head": ["2.weight", "2.bias"], "head_share": 0.2}
    clipper = Clipper(model, loss, clip_norm=clip_norm, **settings)
    assert (
        reference.relative_error(clipper.sum(np.array(families.UNITS), reference.loader(batch)), expected)
        < 1e-4
    )
    assert reference.relative_error(expected, reference.clip_and_sum(rows, clip_norm)) > 1e-2


def test_a_norm_so_large_that_its_weight_is_denormal():
    model = nn.Linear(1100, 1100, bias=False)
    nn.init.zeros_(model.weight)
    batch = {"inputs": torch.zeros(2, 260, 1100), "slopes": torch.zeros(2, 260, 1100)}
    batch["inputs"][1, 0, 0], batch["slopes"][1, 0, 0] = 3e22, 4.6e22

    def loss(model, batch):
        return (model(batch["inputs"]) * batch["slopes"]).sum(dim=(1, 2))

    assert clipped_gradient_sum(model, loss, batch, units=[0, 1], clip_norm=1.0)["weight"].norm() <= 1.0001

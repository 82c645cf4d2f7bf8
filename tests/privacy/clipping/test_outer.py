import math

import numpy as np
import pytest
import torch

from mixmin.privacy.clipping.outer import LEFT, RIGHT, OuterClipper


def clipped(left, right, units, clip_norm=1.0):
    clipper = OuterClipper((left.shape[1], right.shape[1]), clip_norm)
    return clipper.sum_parts([(units, lambda rows: {LEFT: left[rows], RIGHT: right[rows]})])


@pytest.mark.parametrize("clip_norm", [0.3, 4, math.inf])
@pytest.mark.parametrize(("count", "num_units"), [(0, 1), (50, 10**6), (50, 7), (9000, 3000), (9000, 2)])
def test_it_is_a_loop_over_units(count, num_units, clip_norm):
    torch.manual_seed(0)
    left, right = torch.randn(count, 3) + 0.5, torch.randn(count, 5) + 0.5
    units, expected = np.random.default_rng(0).integers(num_units, size=count), torch.zeros(15).double()
    for unit in np.unique(units):
        own = (left[units == unit].T @ right[units == unit]).flatten() / (units == unit).sum()
        expected += own * min(1, clip_norm / own.norm())
    torch.testing.assert_close(clipped(left, right, units, clip_norm), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    "scales", [(1, 1), (1e30, 1e-25), (1e-25, 1e30), (1e30, 1e30), (1e9, 1), (math.nan, 1), (1, math.inf)]
)
@pytest.mark.parametrize("signs", [[1], [1, 1, 1], [1, -1.0000001]])
def test_a_unit_moves_it_by_the_clip_norm_at_most(scales, signs):
    torch.manual_seed(0)
    others, units = (torch.randn(40, 3), torch.randn(40, 5)), np.arange(40) // 2
    own = (
        torch.tensor(signs)[:, None] * torch.randn(3) * scales[0],
        torch.randn(5).repeat(len(signs), 1) * scales[1],
    )
    both = clipped(
        *(torch.cat(pair) for pair in zip(others, own, strict=True)), np.r_[units, [99] * len(signs)]
    )
    assert (both - clipped(*others, units)).norm() <= 1.02

"""The definition of the clipped sum, as a loop over units that shares no code with the product."""

from contextlib import contextmanager

import numpy as np
import torch
from torch._C import _functorch as functorch

from mixmin.privacy.clipping import Clipper, clipped_gradient_sum


def unit_gradients(model, loss, batch, units):
    """[units, parameters] in double precision."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    rows = []
    for unit in np.unique(units):
        records = torch.from_numpy(np.asarray(units) == unit)
        mean = loss(model, {name: value[records] for name, value in batch.items()}).mean()
        parts = torch.autograd.grad(mean, parameters, materialize_grads=True)
        rows.append(torch.cat([part.to_dense().flatten() for part in parts]).double())
    return torch.stack(rows)


def clip_and_sum(rows, clip_norm):
    return (rows * (clip_norm / rows.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0)


def median_clipped_sum(model, loss, batch, units):
    """A clip norm that some units exceed and some do not, and the sum that it gives."""
    rows = unit_gradients(model, loss, batch, units)
    clip_norm = float(rows.norm(dim=1).quantile(0.5))
    return clip_norm, clip_and_sum(rows, clip_norm)


def flatten(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients.values()]).double()


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def loader(batch):
    return lambda positions: {name: value[positions] for name, value in batch.items()}


@contextmanager
def forward_passes(model):
    """Yields a list that gets the number of records of each forward pass."""
    passes = []

    def count(_, args, kwargs):
        first = next(iter([*args, *kwargs.values()]))
        side_by_side = first.numel() and functorch.is_batchedtensor(first)
        passes.append(
            len(first) * (functorch.get_unwrapped(first).numel() // first.numel() if side_by_side else 1)
        )

    handle = model.register_forward_pre_hook(count, with_kwargs=True)
    yield passes
    handle.remove()


def assert_exact(model, loss, batch, units):
    """Compare each parameter with the loop, on a first and a second call. Returns the second's passes."""
    clip_norm, expected = median_clipped_sum(model, loss, batch, units)
    for _ in range(2):
        with forward_passes(model) as passes:
            actual = clipped_gradient_sum(model, loss, batch, units=units, clip_norm=clip_norm)
        assert list(actual) == [name for name, value in model.named_parameters() if value.requires_grad]
        parts = expected.split([gradient.numel() for gradient in actual.values()])
        for (name, gradient), part in zip(actual.items(), parts, strict=True):
            assert gradient.shape == model.get_parameter(name).shape
            assert (gradient.flatten() - part).norm() <= 1e-4 * part.norm() + 1e-6 * expected.norm(), name
        assert relative_error(flatten(actual), expected) < 1e-4
    assert all(parameter.grad is None for parameter in model.parameters())
    return passes


class Alone:
    """The peers of a single process."""

    rank, size = 0, 1

    def sum(self, tensor):
        return tensor


def moved_by_an_idle_unit(model, loss, batch, *, autocast):
    """The most that a unit with a loss of zero moves the sum, in clip norms, and the batch sizes seen.

    It comes first, and so pushes the other units into other physical batches, or leaves one alone in its own.
    """
    units, moves = np.array([0, 1, 2, 3, 4, 5, 6, 6]), []
    load = loader(batch | {"counts": torch.from_numpy(units > 0)})
    clipper = Clipper(
        model, lambda m, b: loss(m, b) * b["counts"], clip_norm=1e-3, physical_batch_size=4, autocast=autocast
    )
    clipper.dry_run(load(np.arange(1, 5)))
    with forward_passes(model) as passes:
        for count in range(2, len(units) + 1):
            without = clipper.sum(units[1:count], lambda positions: load(positions + 1))
            moves.append(float((clipper.sum(units[:count], load) - without).norm()) / 1e-3)
    return max(moves), set(passes)

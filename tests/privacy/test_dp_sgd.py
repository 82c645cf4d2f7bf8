"""Rules 2 to 5, on the step that `finetune` takes."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from mixmin.privacy.clipping import Clipper
from mixmin.privacy.dp_sgd import PrivateGradient, UnitExamples
from mixmin.privacy.keys import SecretKey, tag_units
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.training.ranks import Ranks

KEY = SecretKey.insecure(0)


def step_on(gradients, ids, mechanism, *, clip_norm=1.0, expected=1.0, key=KEY, seen=None, **options):
    """Each record's gradient is its row of `gradients`."""
    gradients = torch.as_tensor(np.asarray(gradients), dtype=torch.float32)
    units, owners = np.unique(np.array(ids, dtype=str), return_inverse=True)

    def load(rows, draws):
        if seen is not None:
            seen.extend(zip(rows.tolist(), map(tuple, draws), strict=True))
        return {"inputs": gradients[rows]}

    model = nn.Linear(gradients.shape[1], 1, bias=False)
    clipper = Clipper(
        model, lambda model, batch: model(batch["inputs"])[:, 0], clip_norm=clip_norm, physical_batch_size=8
    )
    examples = UnitExamples(tag_units(units), owners, load, num_draws=0 if seen is None else 2)
    return PrivateGradient(mechanism, key, examples, clipper, expected, Ranks(torch.device("cpu")), **options)


def test_units_are_sampled_independently_at_the_accounted_rate():
    mechanism, units = GaussianMechanism(1, 0.2, 2000), tag_units(map(str, range(100)))
    picks = np.array([mechanism.sample(units, KEY, step) for step in range(2000)])
    assert picks.mean() == pytest.approx(0.2, abs=0.003)
    # Batches of a fixed size would have no variance.
    assert picks.sum(axis=1).var() == pytest.approx(100 * 0.2 * 0.8, rel=0.1)
    assert (mechanism.sample(units[1:], KEY, 0) == picks[0, 1:]).all()


def test_the_step_uses_the_sample_and_takes_units_whole():
    mechanism, ids = GaussianMechanism(0, 0.5, 1), [*"abcdefghij"] * 2
    total = step_on(np.tile(np.eye(10), (2, 1)), ids, mechanism, expected=2)(0)
    assert total.tolist() == mechanism.sample(tag_units("abcdefghij"), KEY, 0).tolist()


def test_no_step_is_taken_beyond_the_accounted_ones():
    with pytest.raises(ValueError, match="outside the 3 steps"):
        step_on(np.ones((1, 2)), ["a"], GaussianMechanism(1, 1, 3))(3)


@pytest.mark.parametrize("num_records", [0, 5])
def test_the_noise_has_the_stated_scale_even_on_an_empty_batch(num_records):
    gradient = step_on(
        np.zeros((num_records, 50_000)),
        range(num_records),
        GaussianMechanism(3, 0.5, 2),
        clip_norm=0.7,
        expected=20,
    )
    first, second = gradient(0), gradient(1)
    assert first.std() == pytest.approx(3 * 0.7 / (0.5 * 20), rel=0.015)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02


@pytest.mark.parametrize("num_units", [3, 30])
def test_the_divisor_is_public(num_units):
    mean = step_on(np.ones((num_units, 1)), range(num_units), GaussianMechanism(0, 1, 1), expected=10)(0)
    assert mean.item() == pytest.approx(num_units / 10)


@pytest.mark.parametrize("poison", [1e3, 1e30, np.inf, np.nan])
def test_a_unit_with_50_hostile_records_moves_the_sum_by_at_most_the_clip_norm(poison):
    honest, mechanism = np.random.default_rng(0).normal(size=(20, 6)), GaussianMechanism(0, 1, 1)
    without = step_on(honest, range(20), mechanism, clip_norm=0.5)(0)
    hostile = step_on(
        [*honest, *np.full((50, 6), poison)], [*range(20), *["x"] * 50], mechanism, clip_norm=0.5
    )(0)
    assert (hostile - without).norm() <= 0.5 * (1 + 1e-4)


def test_a_unit_draws_its_records_and_augmentations_from_the_key_alone():
    def draws(ids, key, step=0):
        seen = []
        step_on(
            np.ones((len(ids), 1)),
            ids,
            GaussianMechanism(1, 1, 2),
            key=key,
            seen=seen,
            max_examples=2,
            augmentations=3,
        )(step)
        return sorted(entry for entry in seen if entry[0] < 9)

    alone = draws(["m"] * 9, KEY)
    assert len(set(alone)) == 6
    assert len({row for row, _ in alone}) == 2
    assert draws(["m"] * 9 + ["a"] * 4, KEY) == alone
    assert draws(["m"] * 9, SecretKey.insecure(1)) != alone != draws(["m"] * 9, KEY, step=1)


@pytest.mark.parametrize("size", [2, 3])
def test_a_unit_stays_on_its_rank_whoever_else_is_there(size):
    def by_rank(ids):
        step = step_on(np.eye(30)[ids], [f"{unit:02}" for unit in ids], GaussianMechanism(0, 1, 1))
        peers = [SimpleNamespace(rank=rank, size=size, sum=lambda total: total) for rank in range(size)]
        return torch.stack([replace(step, peers=one)(0) for one in peers])

    everyone = by_rank(range(30))
    assert everyone.sum(0).tolist() == pytest.approx([1] * 30)
    assert everyone.sum(1).min() > 0
    torch.testing.assert_close(by_rank(range(1, 30))[:, 1:], everyone[:, 1:])

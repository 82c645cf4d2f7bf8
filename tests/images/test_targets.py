"""The mixture's soft labels and likelihoods, against loops that follow the method word for word."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from mixmin.config.data import Public
from mixmin.data.records import Records, string_array
from mixmin.tasks.modalities.image.augment import _grid, augment
from mixmin.tasks.objectives.classes import Classes, LabelLoss
from mixmin.tasks.supervised.mixture import MixtureTargets, as_batch
from mixmin.tasks.supervised.sources import label_sources
from mixmin.training.scaling import ScaledHead

RNG = np.random.default_rng(0)


def public_set(labels, names, **keys):
    labels = np.array(labels, dtype=np.int8)
    ids = string_array([str(row) for row in range(len(labels))])
    return Public(path="unused", **keys), Records(None, np.arange(len(labels)), ids, None, labels, names)


def two_sets():
    sets = {
        "a": public_set([[1, 0], [-1, 1], [0, 0]], ("x", "y"), split_by="labels"),
        "b": public_set([[1], [0]], ("z",), split_by="labels"),
    }
    return label_sources(sets, ("first", "second"), exclusive=False)


def test_the_expected_pretraining_loss_is_the_weighted_loss_of_the_sources():
    public, weights = two_sets(), RNG.dirichlet(np.ones(3), size=2)
    logits = [torch.randn(len(domain), 2) for domain in public.domains]
    targets, found = MixtureTargets(public, weights, Classes.targets), 0
    for index, domain in enumerate(public.domains):
        batch = targets(np.full(len(domain), index), np.arange(len(domain))) | {"inputs": logits[index]}
        found += targets.shares[index] * LabelLoss(exclusive=False)(nn.Identity(), batch).mean()

    expected = 0
    for output in range(2):
        for source, (domain, column) in enumerate([(0, 0), (0, 1), (1, 0)]):
            labels = public.domains[domain].labels[:, column]
            for record in np.flatnonzero(labels >= 0):
                one = functional.binary_cross_entropy_with_logits(
                    logits[domain][record, output], torch.tensor(float(labels[record]))
                )
                expected += weights[output, source] * one / len(labels)
    assert float(found) == pytest.approx(float(expected), rel=1e-5)


def test_a_label_is_scored_by_each_sources_chance_of_it():
    probabilities = [np.array([[0.1, 0.2]]), np.array([[0.7]])]
    assert np.exp(Classes.log_likelihoods(two_sets(), probabilities, np.array([[1, 0]])))[0] == pytest.approx(
        np.array([[0.1, 0.2, 0.7], [0.9, 0.8, 0.3]])
    )
    assert not Classes.log_likelihoods(two_sets(), probabilities, np.array([[-1, -1]])).any()


def test_sources_with_the_tasks_classes_share_one_weight_vector():
    sets = {name: public_set([[1, 0], [0, 1]], ("cat", "dog")) for name in "ab"}
    public = label_sources(sets, ("dog", "cat"), exclusive=True)
    scores = Classes.log_likelihoods(
        public, [np.array([[0.2, 0.6]]), np.array([[0.5, 0.5]])], np.array([[1, 0]])
    )
    assert public.sources.outputs == ("all",)
    assert np.exp(scores).ravel() == pytest.approx([0.75, 0.5])


@pytest.mark.parametrize("exclusive", [False, True])
def test_the_loss_is_torchs_with_unknown_labels_masked(exclusive):
    logits, class_weights = torch.randn(3, 2), torch.tensor([3.0, 0.5])
    batch = as_batch(Classes.targets(np.array([[1, 0], [0, 1], [-1, -1]]))) | {"inputs": logits}
    shifted = logits[:2] + class_weights.log()
    expected = (
        functional.cross_entropy(shifted, torch.arange(2), class_weights, reduction="none")
        if exclusive
        else functional.binary_cross_entropy_with_logits(
            shifted, torch.eye(2), pos_weight=class_weights, reduction="none"
        ).sum(dim=1)
    )
    assert LabelLoss(exclusive, (3.0, 0.5))(nn.Identity(), batch).tolist() == pytest.approx(
        [*expected.tolist(), 0], rel=1e-5
    )


@pytest.mark.parametrize("bias", [True, False])
def test_a_head_on_scaled_features_is_the_same_function(bias):
    head, features = nn.Linear(5, 2, bias), 3 * torch.randn(20, 5) + 4
    scaled = ScaledHead(head, features)
    torch.testing.assert_close(scaled(features), head(features))
    nn.init.normal_(scaled.linear.weight)
    scaled.write_to(head)
    torch.testing.assert_close(scaled(features), head(features))


@pytest.mark.parametrize("space", [(5, 7), (3, 4, 6)])
def test_the_grid_is_torchs(space):
    transform = torch.randn(2, len(space), len(space) + 1)
    expected = nn.functional.affine_grid(transform, [2, 1, *space], align_corners=False)
    torch.testing.assert_close(_grid(transform, space), expected)


@pytest.mark.parametrize("shape", [(1, 6, 6), (1, 4, 6, 6)])
def test_middling_draws_leave_an_image_alone_and_the_last_mirrors_it(shape):
    pixels, draws = torch.rand(2, *shape) * 255, np.full((2, 7), 0.5)
    draws[1, 6] = 0
    torch.testing.assert_close(
        augment(pixels, draws), torch.stack([pixels[0], pixels[1].flip(-1)]), atol=1e-3, rtol=0
    )
    assert not math.isclose(augment(pixels, RNG.random((2, 6))).sum(), pixels.sum())

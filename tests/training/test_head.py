"""A private head against scikit-learn, and against its own start."""

import math

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch import nn

from mixmin.config.schema import Config
from mixmin.privacy.accounting import budget_mu, full_batch
from mixmin.privacy.budget import Budget
from mixmin.privacy.dp_sgd import UnitExamples
from mixmin.privacy.keys import SecretKey, tag_units
from mixmin.privacy.plan import FINETUNE, Query
from mixmin.privacy.split import Interval
from mixmin.tasks.objectives.classes import Classes
from mixmin.training.adam import NoiseCorrectedAdam
from mixmin.training.head import fit_head
from mixmin.training.jobs import LinearHead
from mixmin.training.ranks import Ranks
from mixmin.training.steps import PrivateSteps

SIZE, STEPS = 20, 50


def records(count, seed):
    """Features far from the origin and of unequal spread, and a label with a rate near 0.1."""
    rng = np.random.default_rng(seed)
    causes = rng.normal(size=(count, SIZE))
    labels = rng.random(count) < 1 / (1 + np.exp(3 - causes[:, :3].sum(axis=1)))
    return (100 * (causes / np.sqrt(np.arange(1, SIZE + 1)) + 2)).astype(np.float32), labels


def as_batch(features, labels):
    present = torch.from_numpy(labels[:, None]).float()
    return {"inputs": torch.from_numpy(features), "present": present, "absent": 1 - present}


TRAIN, TEST = records(2000, 0), records(5000, 1)


def fitted(epsilon, features=TRAIN[0], start=None, optimizer=None, seed=0, test=TEST[0]):
    """The test records' probabilities. Without a start there are no public records either."""
    private = {"name": "any", "path": "any", "classes": ["yes"]}
    privacy = {"epsilon": epsilon, "delta": 1e-5}
    config = Config(task="binary", output="any", private=private, privacy=privacy, model={"name": "any"})
    query = Query(FINETUNE, "train", Interval(0, 1), full_batch(budget_mu(epsilon, 1e-5), STEPS))
    steps = PrivateSteps(
        budget=Budget((query,), SecretKey.insecure(seed), None),
        name=FINETUNE,
        expected_units=len(features),
        config=config,
        ranks=Ranks(torch.device("cpu")),
        examples=UnitExamples(tag_units(map(str, range(len(features)))), np.arange(len(features)), None),
        unspent=list(range(STEPS)),
        total=STEPS,
    )
    layer, objective, batch = nn.Linear(SIZE, 1), Classes(config), as_batch(features, TRAIN[1])
    layer.weight.data = torch.tensor(start.coef_).float() if start else torch.zeros(1, SIZE)
    layer.bias.data = torch.tensor(start.intercept_).float() if start else torch.zeros(1)
    public, labels = records(500, 2)
    sample = as_batch(public if start else np.random.default_rng(0).random(public.shape, np.float32), labels)
    head = LinearHead(
        layer=layer,
        loss=objective.finetuning_loss(None),
        is_made_up=not start,
        sample=dict,
        is_new=not start,
        is_softmax=False,
        base_rates=objective.base_rates,
    )
    fit_head(head, batch, sample, steps, config.finetune.filled({"optimizer": optimizer}))
    assert not steps
    return layer(torch.from_numpy(test)).sigmoid().detach().numpy()[:, 0]


def ordinary_fit(features, labels):
    model = LogisticRegression(solver="newton-cholesky").fit(features.astype(float), labels)
    return model, log_loss(TEST[1], model.predict_proba(TEST[0]))


@pytest.mark.parametrize(("epsilon", "margin"), [(math.inf, 0.01), (1, 0.03)])
def test_with_no_public_records_it_comes_near_an_ordinary_fit_and_predicts_the_rate(epsilon, margin):
    predicted = fitted(epsilon)
    assert log_loss(TEST[1], predicted) < ordinary_fit(*TRAIN)[1] + margin
    assert predicted.mean() == pytest.approx(TEST[1].mean(), abs=0.02)


def test_adam_is_taken_if_asked_for_and_needs_no_step_size():
    found = fitted(1, optimizer="adam")
    assert not np.allclose(found, fitted(1), atol=1e-3)
    assert log_loss(TEST[1], found) < ordinary_fit(*TRAIN)[1] + 0.04


def test_outlying_records_do_no_harm():
    features = TRAIN[0].copy()
    features[:20] *= 1e6
    features[20] = np.nan
    assert log_loss(TEST[1], fitted(math.inf, features)) < ordinary_fit(*TRAIN)[1] + 0.015


@pytest.mark.parametrize("epsilon", [0.01, 1])
def test_a_good_start_is_kept(epsilon):
    start, before = ordinary_fit(*records(20_000, 3))
    assert log_loss(TEST[1], fitted(epsilon, start=start)) < before + 0.01


@pytest.mark.parametrize("seed", range(8))
def test_noise_that_drowns_the_records_leaves_a_head_unsure(seed):
    """Huge logits would also drown the other sites of a merge."""
    features, tiny_budget = TRAIN[0] / 400, 0.001
    predicted = fitted(tiny_budget, features, seed=seed, test=TEST[0] / 400)
    assert 1e-3 < np.median(predicted) < 1 - 1e-3


def test_the_corrected_adam_is_adam_on_the_signal_alone():
    """Each gradient has a mean of 3 and noise of deviation 2, so plain Adam would go 3 / √13 as far."""
    weights, generator = nn.Parameter(torch.zeros(1000)), torch.Generator().manual_seed(0)
    optimizer = NoiseCorrectedAdam([{"params": [weights], "lr": 0.01}], betas=(0.9, 0.999), noise=2.0)
    for _ in range(100):
        weights.grad = 3 + 2 * torch.randn(1000, generator=generator)
        optimizer.step()
    assert weights.mean().item() == pytest.approx(-1, abs=0.03)

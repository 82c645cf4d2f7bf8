"""Units of unequal size, against scikit-learn's fit of the rows."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression

import mixmin
from mixmin.models.table_predict import predict_rows
from mixmin.privacy.dp_sgd import PrivateGradient
from mixmin.training.checkpoint import Checkpoint
from mixmin.training.unit_sizes import NUM_BINS, Weighing, bins, weighings

pytestmark = pytest.mark.slow


def until_the_event(count=3000):
    """A patient's rows end with the event, so those who have it have fewer."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"patient": np.arange(count).repeat(6), "x": rng.normal(size=6 * count)})
    rows["y"] = (rng.random(len(rows)) < expit(rows["x"] - 3)) * 1
    return rows[rows.groupby("patient")["y"].cumsum() == rows["y"]]


def the_sick_return(count=3000):
    """All of a patient's rows have the diagnosis, and those who have it have more."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=count)
    sick = rng.random(count) < expit(x - 2)
    owners = np.arange(count).repeat(rng.integers(1, 3, count) + 3 * sick)
    return pd.DataFrame({"patient": owners, "x": x[owners], "y": sick[owners] * 1})


def config_of(folder, rows, epsilon, task="binary", model="additive", **finetune):
    rows.to_csv(folder / "rows.csv", index=False)
    private = {"name": "rows", "path": folder / "rows.csv", "unit": "patient", "labels": "y"}
    private |= {"classes": ["y"]} if task == "binary" else {"label_range": [0, 1]}
    settings = {
        "task": task,
        "modality": "table",
        "output": folder / "run",
        "private": private | {"columns": {"x": {"range": [-3, 3]}}},
        "model": {"name": model},
        "privacy": {"epsilon": epsilon, "delta": 1e-6, "insecure_seed": 0},
        "split": {"test": 0},
        "compute": {"physical_batch_size": 4096},
        "finetune": finetune,
    }
    return mixmin.load_config(settings)


def predictions(folder, rows, epsilon, **settings):
    release = mixmin.run(config_of(folder, rows, epsilon, **settings))
    return predict_rows(release / "model", str(folder / "rows.csv"))[:, 0]


@pytest.mark.parametrize("table", [until_the_event, the_sick_return])
@pytest.mark.parametrize(("epsilon", "margin"), [(math.inf, 0.1), (1, 0.2)])
@pytest.mark.parametrize(
    "settings",
    [{}, {"max_records_per_unit": 2}, {"model": "mlp", "method": "full"}, {"model": "mlp", "method": "lora"}],
    ids=str,
)
def test_the_probabilities_are_those_of_a_plain_fit(tmp_path, table, epsilon, margin, settings):
    rows = table()
    plain = LogisticRegression().fit(rows[["x"]], rows["y"]).predict_proba(rows[["x"]])[:, 1]
    predicted = predictions(tmp_path, rows, epsilon, **settings)
    assert predicted.mean() == pytest.approx(plain.mean(), rel=margin)
    if "model" not in settings:  # A random network's features are another model than the plain fit's.
        assert np.abs(predicted - plain).mean() < 2.5 * margin * plain.mean()


def test_without_noise_descent_converges_to_the_plain_fit(tmp_path):
    rows = until_the_event()
    plain = LogisticRegression().fit(rows[["x"]], rows["y"]).predict_proba(rows[["x"]])[:, 1]
    predicted = predictions(tmp_path, rows, math.inf, steps=300, sample_rate=1, learning_rate=0.1)
    assert predicted.mean() == pytest.approx(plain.mean(), rel=0.02)


@pytest.mark.parametrize(("epsilon", "margin"), [(math.inf, 0.01), (1, 0.03)])
def test_the_same_for_a_number(tmp_path, epsilon, margin):
    rows = the_sick_return()
    rows["y"] = 0.3 + 0.4 * rows["y"]
    plain = LinearRegression().fit(rows[["x"]], rows["y"]).predict(rows[["x"]])
    predicted = predictions(tmp_path, rows, epsilon, task="regression")
    assert predicted.mean() == pytest.approx(plain.mean(), abs=margin)


def test_in_every_step_a_huge_unit_moves_the_sum_by_at_most_the_clip_norm(tmp_path, monkeypatch):
    rows = until_the_event(1000)
    rows = pd.concat([rows, pd.DataFrame({"patient": -1, "x": 3.0, "y": np.ones(500, dtype=int)})])
    moves, take_step = [], PrivateGradient.__call__

    def measuring(self, step):
        own = self.examples.by_unit[self.examples.sizes.argmax()]
        alone = type(self.clipper).sum_parts(self.clipper, self.examples.parts(own, np.empty((len(own), 0))))
        moves.append(float(alone.norm()))
        return take_step(self, step)

    monkeypatch.setattr(PrivateGradient, "__call__", measuring)
    predictions(tmp_path, rows, 2, clip_norm=0.5)
    assert len(moves) == 50
    assert max(moves) == pytest.approx(0.5, rel=1e-4)


def test_noise_does_not_make_single_records_look_like_several():
    generator, exact = torch.Generator().manual_seed(0), bins(torch.tensor([[1.0, 1], [1, 0]])).mean(dim=0)
    for noise in np.geomspace(1e-3, 3, 200):
        noisy = exact + noise * torch.randn(NUM_BINS, generator=generator)
        assert weighings(noisy, noise, noise / 7, 1) == (Weighing(), Weighing())


@pytest.mark.parametrize("sizes_are_lost", [False, True])
def test_a_resumed_run_never_asks_again_for_sizes_that_it_follows_from(tmp_path, monkeypatch, sizes_are_lost):
    config = config_of(tmp_path, until_the_event(300), 1, model="mlp", method="full", steps=20)
    taken, take_step = [], PrivateGradient.__call__

    def dying_once(self, step):
        taken.append(step)
        if taken == list(range(16)):
            raise KeyboardInterrupt
        return take_step(self, step)

    monkeypatch.setattr(Checkpoint, "is_due", True)
    monkeypatch.setattr(PrivateGradient, "__call__", dying_once)
    with pytest.raises(KeyboardInterrupt):
        mixmin.run(config)
    if sizes_are_lost:
        next(tmp_path.rglob("*.sizes")).unlink()
    mixmin.run(config)
    assert taken[16:] == list(range(0 if sizes_are_lost else 15, 20))

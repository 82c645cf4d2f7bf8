"""Finetuning's phases share one mechanism, with or without public sets."""

import numpy as np
import pytest

import mixmin
from mixmin.evaluation import macro_auroc
from mixmin.pretrain import pretrain
from mixmin.privacy.dp_sgd import PrivateGradient
from mixmin.runs.run import open_run
from tests.text import tiny as text
from tests.tiny import MEANING, configure, write_run

STEPS = 30


@pytest.fixture
def taken(monkeypatch):
    numbers, take_step = [], PrivateGradient.__call__
    monkeypatch.setattr(
        PrivateGradient, "__call__", lambda self, step: numbers.append(step) or take_step(self, step)
    )
    return numbers


@pytest.mark.parametrize("method", ["head", "lora", "full"])
def test_without_public_sets_images_are_learned_and_each_step_is_taken_once(tmp_path, taken, method):
    path = write_run(tmp_path, public={}, finetune={"method": method, "steps": STEPS, "sample_rate": 0.2})
    with open_run(config := configure(path, privacy__epsilon=8, privacy__insecure_seed=0)) as run:
        mixmin.run(config)
        records = run.test_records()
        predicted = run.task.apply(run.task.load(run.model), records)
    assert taken == list(range(STEPS))
    assert macro_auroc(records.labels, predicted) > 0.6
    assert predicted.mean() == pytest.approx(0.35, abs=0.1)


def test_without_public_sets_text_ends_below_its_starting_loss(tmp_path, taken):
    path = text.write_run(tmp_path, mixture={"method": "uniform"}, pretrain={"steps": 0})
    start = pretrain(configure(path))
    changes = {"model": {"name": str(start), "max_length": 16}, "finetune": {"steps": 16, "sample_rate": 0.2}}
    config = configure(path, **changes, public={}, output=tmp_path / "alone", privacy__insecure_seed=0)
    with open_run(config) as run:
        mixmin.run(config)
        before, after = (
            run.task.apply(model, run.test_records())[:, 0]
            for model in (run.task.start(), run.task.load(run.model))
        )
    assert taken == list(range(16))
    assert np.sum(after) < np.sum(before)


def test_pretraining_fits_the_head_before_the_body_moves(tmp_path):
    path = write_run(
        tmp_path,
        mixture={"method": "fixed", "prior": {name: {f"corners/{own}": 1} for name, own in MEANING.items()}},
    )
    start = pretrain(
        configure(path, pretrain__steps=0, private__classes=["other"], mixture={"method": "uniform"})
    )
    scores = []
    for count in (0, 100):
        changes = {"model": {"name": str(start)}, "pretrain": {"steps": 1, "head_steps": count}}
        with open_run(config := configure(path, **changes, output=tmp_path / f"after-{count}")) as run:
            records = run.private_data.records
            predicted = run.task.apply(run.task.load(pretrain(config)), records)
        scores.append(macro_auroc(records.labels, predicted))
    assert scores[1] > scores[0] + 0.03

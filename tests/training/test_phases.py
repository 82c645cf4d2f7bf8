"""Finetuning's phases share one mechanism, with or without public sets."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import mixmin
from mixmin.evaluation import macro_auroc
from mixmin.pretrain import pretrain
from mixmin.privacy.dp_sgd import PrivateGradient
from mixmin.runs.run import open_run
from mixmin.training.checkpoint import Checkpoint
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
            for model in (run.task.initial_model(), run.task.load(run.model))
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


def test_a_resumed_body_asks_for_no_step_that_its_checkpoint_follows_from(tmp_path, taken, monkeypatch):
    path = write_run(tmp_path, public={}, finetune={"method": "full", "steps": 16, "sample_rate": 0.05})
    monkeypatch.setattr(Checkpoint, "is_due", True)
    take_step = PrivateGradient.__call__

    def dying(self, step):
        if step == 12:
            raise KeyboardInterrupt
        return take_step(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(PrivateGradient, "__call__", dying)
        with pytest.raises(KeyboardInterrupt):
            mixmin.run(path)
    mixmin.run(path)
    assert taken == list(range(16))


class Observing(nn.Module):
    """It remembers having seen a dark image. Private images are dark, and made-up ones are not."""

    def __init__(self, num_classes):
        super().__init__()
        self.body, self.head = nn.Linear(3 * 8 * 8, 4), nn.Linear(4, num_classes)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, pixels):
        self.seen.copy_(self.seen.maximum((pixels.flatten(1).mean(dim=1) < -0.4).any()))
        return self.head(self.body(pixels.flatten(1)))


@pytest.mark.parametrize("method", ["head", "full"])
def test_passes_outside_the_clipper_leave_no_record_in_a_buffer(tmp_path, method):
    model = {"name": f"{__name__}:Observing", "image_size": 8}
    path = write_run(tmp_path, public={}, model=model, finetune={"method": method, "steps": 16})
    assert load_file(mixmin.run(path) / "model/model.safetensors")["seen"] == 0

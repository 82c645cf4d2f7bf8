"""Run under torchrun: trains in both ways with a fixed key, and saves each rank's weights."""

import os
import sys
from pathlib import Path

import pytest
import torch

from mixmin import InputError
from mixmin.privacy.keys import SecretKey
from tests.own_loop import small, small_text


def both(folder, rank):
    small.train(model := small.new_model(), sample_rate=0.3)
    trainer = small_text.new_trainer(folder, small_text.classifier(seed=rank), name="mail", optim="sgd")
    trainer.train()
    return [*model.state_dict().values(), *trainer.model.state_dict().values()]


if __name__ == "__main__":
    SecretKey.generate = lambda: SecretKey.insecure(0)
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    with pytest.raises(InputError, match="seed every rank alike"):
        small.dpsgd(small.new_model(seed=rank))
    torch.save(both(folder / "trainer", rank), folder / f"{rank}.pt")

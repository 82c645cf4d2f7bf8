"""A physical batch that does not fit is found before the charge, and never answered with smaller passes."""

import pytest
import torch
from torch import nn

import mixmin
from mixmin.errors import InputError
from mixmin.models.classifier import Classifier
from mixmin.privacy.clipping import check_model
from mixmin.privacy.clipping.apart import is_of_records
from mixmin.privacy.dp_sgd import PrivateGradient
from mixmin.privacy.ledger import Ledger
from mixmin.training.memory import activation_checkpointing
from tests.privacy.clipping import families, reference
from tests.tiny import configure, write_run

QUICK = {"mixture__method": "uniform", "pretrain__steps": 0, "finetune__method": "full", "finetune__steps": 2}


def num_records(tensor):
    """With those that vmap hides."""
    return len(torch._C._functorch.get_unwrapped(tensor) if is_of_records(tensor) else tensor)


def limit_memory(monkeypatch, fits):
    forward = Classifier.forward

    def limited(self, pixels):
        if torch.is_grad_enabled() and not fits(num_records(pixels)):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, pixels)

    monkeypatch.setattr(Classifier, "forward", limited)


def count_charges(monkeypatch):
    charges, charge = [], Ledger.charge
    monkeypatch.setattr(Ledger, "charge", lambda *args, **named: charges.append(1) or charge(*args, **named))
    return charges


def test_a_batch_that_does_not_fit_is_refused_before_the_charge(tmp_path, monkeypatch):
    charges = count_charges(monkeypatch)
    limit_memory(monkeypatch, lambda count: count < 128)
    with pytest.raises(InputError, match=r"compute\.physical_batch_size: .* 128 records"):
        mixmin.run(configure(write_run(tmp_path), **QUICK))
    assert not charges


def test_running_out_later_stops_the_stage_and_a_smaller_batch_goes_on_for_nothing(tmp_path, monkeypatch):
    charges, path, steps, take_step = (
        count_charges(monkeypatch),
        write_run(tmp_path),
        [],
        PrivateGradient.__call__,
    )
    monkeypatch.setattr(
        PrivateGradient, "__call__", lambda self, step: steps.append(step) or take_step(self, step)
    )
    limit_memory(monkeypatch, lambda count: not steps or count <= 64)
    with pytest.raises(InputError, match=r"compute\.physical_batch_size"):
        mixmin.run(configure(path, **QUICK))
    smaller = {"compute__physical_batch_size": 64, "compute__activation_checkpointing": True}
    assert mixmin.run(configure(path, **QUICK, **smaller)).exists()
    assert len(charges) == 1


def test_a_loop_of_ones_own_is_refused_before_the_charge():
    def loss(model, batch):
        if num_records(batch["x"]) > 10:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return model(batch["x"])[:, 0]

    settings = {"epsilon": 1, "delta": 1e-5, "steps": 2, "sample_rate": 0.5, "name": "own"}
    with pytest.raises(InputError, match=r"physical_batch_size: .* 20 records"):
        mixmin.DPSGD(nn.Linear(2, 1), loss, {"x": torch.randn(99, 2)}, **settings, physical_batch_size=20)


@pytest.mark.parametrize("family", ["resnet18", "vit", "gpt2", "lora_llama"])
def test_checkpointed_blocks_save_less_and_give_the_same_sum_in_one_pass(family):
    model, loss, batch = families.build(family)

    def numbers_saved():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()), int):
            loss(model, batch)
        return sum(saved)

    without = numbers_saved()
    with activation_checkpointing(model):
        assert numbers_saved() < 0.9 * without
        assert check_model(model, loss, batch).obstacle is None
        assert reference.assert_exact(model, loss, batch, families.UNITS) == [len(families.UNITS)]
    assert numbers_saved() == without

"""What a step of `DPSGD` computes, from each kind of data, and what it leaves alone."""

import copy
import logging
import math
import random
import sys

import datasets
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from mixmin import InputError, PrivacyRefusal
from tests.own_loop.small import UNITS, dpsgd, gradients, ledger, loss, new_data, new_model
from tests.second_accountant import epsilon_of_statement


def by_loop(model, data, clip_norm):
    model, total = copy.deepcopy(model).eval(), 0
    for unit in set(UNITS):
        rows = [row for row, own in enumerate(UNITS) if own == unit]
        mean = loss(model, {name: value[rows] for name, value in data.items()}).mean()
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(mean, list(model.parameters()))])
        total += (gradient * min(1, clip_norm / gradient.norm())).nan_to_num()
    return total


def on_pairs(model, batch):
    return loss(model, dict(zip("xy", batch, strict=True)))


def as_rows(data):
    return [{"x": x, "y": int(y), "note": "text"} for x, y in zip(data["x"], data["y"], strict=True)]


def as_hub_data(data):
    return datasets.Dataset.from_dict({name: value.tolist() for name, value in data.items()} | {"who": UNITS})


FORMS = {
    "tensors": lambda data: {"data": data},
    "arrays with a column": lambda data: {
        "data": {name: value.numpy() for name, value in data.items()} | {"who": UNITS},
        "units": "who",
    },
    "TensorDataset": lambda data: {"data": TensorDataset(*data.values()), "loss": on_pairs},
    "pairs": lambda data: {"data": Subset(TensorDataset(*data.values()), range(50)), "loss": on_pairs},
    "rows": lambda data: {"data": as_rows(data), "physical_batch_size": 2},
    "workers": lambda data: {"data": as_rows(data), "num_workers": 1, "physical_batch_size": 7},
    "datasets": lambda data: {"data": as_hub_data(data), "units": "who"},
}


@pytest.mark.parametrize("form", FORMS)
def test_a_step_is_the_mean_of_the_units_clipped_gradients(no_noise, form):
    model, data = new_model(), new_data()
    data["x"][0, 0] = math.nan
    found = gradients(dpsgd(model, **FORMS[form](data), clip_norm=0.8, num_units=25, steps=2), model)
    torch.testing.assert_close(found, (by_loop(model, data, 0.8) / 25).expand(2, -1))


@pytest.mark.parametrize("num_units", [20, None])
def test_a_second_accountant_recomputes_epsilon(num_units):
    training = dpsgd(sample_rate=0.3, num_units=num_units)
    spent = [training.epsilon_spent() for step in training if step in (1, 4)]
    stated = training.statement()
    assert 0.97 <= epsilon_of_statement(stated) <= spent[1] <= stated["epsilon"] == 1
    assert {one["partition"] for one in stated["mechanisms"]} == {"all"}
    assert len(stated["mechanisms"]) == 1 + (num_units is None)
    assert "taken as public" in stated["not_covered"][-1]
    stated["mechanisms"][-1]["steps"] = 2
    assert epsilon_of_statement(stated) == pytest.approx(spent[0], rel=0.02)


def test_the_noise_is_as_stated_and_owes_nothing_to_the_seed():
    def noise():
        torch.manual_seed(0)
        model = nn.Linear(20_000, 1, bias=False)
        training = dpsgd(
            model, {"x": torch.zeros(10, 20_000)}, lambda model, batch: model(batch["x"])[:, 0],
            units=None, clip_norm=0.7, sample_rate=0.3,
        )  # fmt: skip
        return gradients(training, model), training.statement()["mechanisms"][0]["noise_multiplier"]

    (first, multiplier), (second, _) = noise(), noise()
    assert first.std(1).tolist() == pytest.approx([multiplier * 0.7 / (0.3 * 20)] * 5, rel=0.03)
    assert (torch.cat([first, second]).corrcoef() - torch.eye(10)).abs().max() < 0.05


class Jittered(Dataset):
    """Sequences of many lengths, with a transform that draws from all three global generators."""

    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        jitter = torch.rand(()) + random.random() + np.random.rand()  # noqa: NPY002
        return torch.full((2 + self.records[index] % 7, 6), self.records[index] / 10) + jitter


def padded_and_mixed(records):
    padded = pad_sequence(records, batch_first=True)
    return padded - 0.5 * padded.mean(0)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_no_collator_or_transform_lets_one_unit_change_another(fixed_key, no_noise, num_workers):
    def total(records):
        model = new_model()
        training = dpsgd(
            model, Jittered(records), lambda model, batch: model(batch).square().mean((1, 2)),
            units=[record // 2 for record in records], clip_norm=0.01, steps=1, num_units=20,
            collate_fn=padded_and_mixed, num_workers=num_workers,
        )  # fmt: skip
        return gradients(training, model)

    assert torch.dist(total([1000, *range(40)]), total(range(40))) == pytest.approx(0.01 / 20, rel=1e-3)


def test_a_dataset_with_a_generator_of_its_own_is_refused():
    own = torch.Generator()
    with pytest.raises(PrivacyRefusal, match="state of its own"):
        dpsgd(
            data=as_rows(new_data()),
            collate_fn=lambda rows: default_collate(rows) | {"x": torch.rand(len(rows), 6, generator=own)},
        )


def test_no_gradient_without_noise_is_left_or_shown():
    model = new_model()
    loss(model, new_data()).mean().backward()
    model[0].requires_grad_(False)
    steps = iter(dpsgd(model))
    next(steps)
    assert model[0].weight.grad is None
    model[3].bias.register_hook(print)
    with pytest.raises(PrivacyRefusal, match=r"3\.bias has a hook"):
        next(steps)


def test_the_host_is_left_as_it_was():
    def state():
        return (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),  # noqa: NPY002
            [(layer.training, sorted(vars(layer)), len(layer._forward_hooks)) for layer in model.modules()],
            [parameter.tolist() for parameter in model.parameters()],
            (torch.is_grad_enabled(), torch.get_num_threads(), sys.stdout, sys.stderr),
            [(one.level, [*one.handlers], one.disabled) for one in map(logging.getLogger, ["", "mixmin"])],
        )

    model = new_model()
    before = state()
    for _ in dpsgd(model, Jittered(range(50)), lambda model, batch: model(batch).sum((1, 2)), units=None):
        assert state() == before


@pytest.mark.parametrize("where", ["terminal", "Jupyter", "file"])
def test_progress_shows_steps_and_epsilon(monkeypatch, capsys, where):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: where == "terminal")
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    if where == "Jupyter":
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    list(dpsgd())
    assert ("step 5/5, ε ≈ 1.00" in capsys.readouterr().err) == (where != "file")


def test_pretrained_batchnorm_trains_once_it_is_in_eval_mode():
    model = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3))
    with pytest.raises(PrivacyRefusal, match=r"1 \(BatchNorm1d\).*model\.eval\(\)"):
        dpsgd(model)
    steps = iter(dpsgd(model.eval()))
    next(steps)
    model.train()(new_data()["x"])
    with pytest.raises(PrivacyRefusal, match="running_mean changed inside the loop"):
        next(steps)
    assert model[1].weight.grad.any()
    assert not model[1].running_mean.any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *[
            ({name: value}, name)
            for name in ("epsilon", "delta", "clip_norm")
            for value in (0, math.nan, None)
        ],
        ({"sample_rate": 64}, "at most 1, not 64"),
        ({"steps": 2.5}, "steps=2.5"),
        ({"name": " "}, "name"),
        ({"units": UNITS[1:]}, "it has 49, and data has 50"),
        ({"units": [*UNITS[1:], math.nan]}, r"units\[49\] is a float"),
        ({"units": "patient"}, "no column 'patient'"),
        ({"data": DataLoader(as_rows(new_data()))}, "pass its .dataset"),
        ({"data": {"x": torch.ones(50, 6), "y": torch.ones(49)}}, "same number of records"),
        ({"data": [], "units": None}, "no records"),
        ({"collate_fn": default_collate}, "collated already"),
        ({"loss": lambda model, batch: loss(model, batch).mean()}, "reduction='none'"),
        ({"loss": lambda model, batch: loss(model, batch) * math.inf}, "not finite"),
        ({"model": nn.DataParallel(new_model())}, r"\.module"),
        ({"model": new_model().requires_grad_(False)}, "no parameter"),
    ],
)
def test_bad_input_is_named_and_costs_nothing(changes, message):
    with pytest.raises(InputError, match=message):
        dpsgd(**changes)
    assert not ledger().path.exists()


def test_a_loss_that_mixes_records_is_refused():
    with pytest.raises(PrivacyRefusal, match="depend on another's"):
        dpsgd(loss=lambda model, batch: loss(model, batch | {"x": batch["x"] - batch["x"].mean(0)}))

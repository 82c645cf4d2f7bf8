"""A small problem for `DPSGD`. Full batches need no numerical accountant, which is slow."""

import torch
from torch import nn
from torch.nn import functional

import mixmin
from mixmin.privacy.ledger import Ledger
from mixmin.runs.folder import ledger_path

UNITS = [f"patient {number % 20}" for number in range(50)]
SETTINGS = {"epsilon": 1, "delta": 1e-5, "steps": 5, "sample_rate": 1, "name": "ward", "num_units": 20}


def new_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(0.5), nn.Linear(8, 3))


def new_data():
    generator = torch.Generator().manual_seed(0)
    return {"x": torch.randn(50, 6, generator=generator), "y": torch.randint(3, (50,), generator=generator)}


def loss(model, batch):
    return functional.cross_entropy(model(batch["x"]), batch["y"], reduction="none")


def dpsgd(model=None, data=None, loss=loss, **changes):
    model, data = new_model() if model is None else model, new_data() if data is None else data
    return mixmin.DPSGD(model, loss, data, **SETTINGS | {"units": UNITS} | changes)


def flat_gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def gradients(training, model):
    return torch.stack([flat_gradient(model) for _ in training])


def train(model, **changes):
    training, optimizer = dpsgd(model, **changes), torch.optim.SGD(model.parameters(), 0.1)
    for _ in training:
        optimizer.step()
    return training


def ledger():
    return Ledger(ledger_path(None))

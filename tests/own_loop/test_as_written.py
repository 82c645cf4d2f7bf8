"""The gradient is that of the caller's own model, loss and batches."""

import copy
import math
from typing import NamedTuple

import pytest
import torch
from timm.layers import DropPath
from torch import nn
from torch.nn import functional
from torch.utils.data import default_collate

from mixmin import InputError, PrivacyRefusal
from tests.own_loop.small import (
    UNITS,
    dpsgd,
    flat_gradient,
    gradients,
    ledger,
    loss,
    new_data,
    new_model,
    train,
)
from tests.privacy.clipping import reference


class Targets(NamedTuple):
    first: int
    second: float


class Noted(torch.Tensor):
    pass


class Graphs:
    def __init__(self, items):
        self.nodes, self.count = torch.cat(items), len(items)
        self.graph = torch.cat([torch.full((len(item),), at) for at, item in enumerate(items)])


def pooled(model, graphs):
    return torch.zeros(graphs.count, 3).index_add(0, graphs.graph, model(graphs.nodes))


def square(outputs):
    return outputs.square().flatten(1).mean(1)


X = new_data()["x"]
# An item by its number, the collate function, the loss, and whether units share a pass.
BATCHES = {
    "a name among tensors": (
        lambda at: (X[at], f"{at}.png", at / 50, 9.0),
        None,
        lambda m, b: square(m(b[0])) * b[2],
        True,
    ),
    "nested": (
        lambda at: {"x": X[at], "y": Targets(at % 3, 0.5)},
        None,
        lambda m, b: square(m(b["x"])) * b["y"].first,
        True,
    ),
    "a subclass": (lambda at: X[at].as_subclass(Noted), None, lambda m, b: square(m(b)), True),
    "text that is read": (
        lambda at: {"x": X[at], "note": "ab" * at},
        None,
        lambda m, b: square(m(b["x"])) * torch.tensor([len(note) / 50 for note in b["note"]]),
        False,
    ),
    "lengths that may be None": (
        lambda at: X[at],
        lambda items: (torch.stack(items), [3] * len(items)),
        lambda m, b: square(m(b[0])) / (1 if b[1] is None else torch.tensor(b[1])),
        False,
    ),
    "a field that may be missing": (
        lambda at: {"x": X[at]} | ({"site": "north"} if UNITS[at] == UNITS[45] else {}),
        None,
        lambda m, b: square(m(b["x"])) * (9 if "site" in b else 1),
        False,
    ),
    "graphs": (lambda at: X[at : at + 1 + at % 3], Graphs, lambda m, b: square(pooled(m, b)), False),
    "time first": (
        lambda at: X[[at, 0]],
        lambda items: torch.stack(items, 1),
        lambda m, b: square(m(b).sum(0)),
        False,
    ),
    "one ragged unit": (lambda at: X[[at] * (2 + (at == 45))], None, lambda m, b: square(m(b)), False),
}


def plain_gradient(model, losses):
    """Of the mean over units of each one's mean."""
    total = sum(one / UNITS.count(unit) for one, unit in zip(losses, UNITS, strict=True)) / 20
    return torch.cat([part.flatten() for part in torch.autograd.grad(total, [*model.parameters()])])


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_is_whatever_the_collate_function_gives(name, caplog):
    (item, collate, own_loss, is_fast), model = BATCHES[name], new_model().eval()
    items = [item(at) for at in range(50)]
    expected = plain_gradient(
        model, [own_loss(model, (collate or default_collate)([one]))[0] for one in items]
    )
    (found,) = gradients(dpsgd(model, items, own_loss, collate_fn=collate, epsilon=math.inf, steps=1), model)
    torch.testing.assert_close(found, expected.as_subclass(torch.Tensor))
    assert not (is_fast and caplog.text)


def test_graphs_that_are_compared_with_each_other_are_refused():
    items = [X[at : at + 2] for at in range(50)]
    with pytest.raises(PrivacyRefusal, match="depend on another's"):
        dpsgd(data=items, loss=lambda m, b: -pooled(m, b).log_softmax(0)[:, 0], collate_fn=Graphs)


def test_an_item_that_names_its_person_needs_units():
    with pytest.raises(InputError, match="'patient_id' seems to say"):
        dpsgd(data=[{"x": X[0], "y": 0, "patient_id": 7}] * 50, units=...)


class DeeplySupervised(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.side, self.path = (
            nn.Linear(6, 6),
            nn.Linear(6, 3),
            nn.Linear(6, 3),
            DropPath(0.5),
        )
        self.recurrent, self.rate = nn.GRU(6, 6, 2, dropout=0.5), 0.5

    def forward(self, x):
        hidden = self.path(functional.dropout(self.first(x), self.rate, self.training))
        hidden = self.recurrent(hidden[None])[0][0]
        return self.last(hidden) + (self.side(hidden) if self.training else 0)


def test_the_model_stays_in_training_mode_without_its_dropout():
    quiet = copy.deepcopy(model := DeeplySupervised())
    quiet.rate = quiet.path.drop_prob = quiet.recurrent.dropout = 0.0
    (found,) = gradients(dpsgd(model, epsilon=math.inf, steps=1), model)
    torch.testing.assert_close(found, plain_gradient(quiet, loss(quiet, new_data())))
    assert (model.path.training, model.recurrent.dropout) == (True, 0.5)


def test_a_penalty_on_the_gradient_is_trained():
    def penalised(model, batch):
        (slope,) = torch.autograd.grad(model(x := batch["x"].requires_grad_()).sum(), x, create_graph=True)
        return loss(model, batch) + square(slope)

    model = new_model().eval()
    (found,) = gradients(dpsgd(model, loss=penalised, epsilon=math.inf, steps=1), model)
    torch.testing.assert_close(found, plain_gradient(model, penalised(model, new_data())))


@pytest.mark.parametrize("where", ["argument", "around", "inside"])
@pytest.mark.parametrize("size", [2, 64])
def test_bf16_is_padded_and_follows_the_weights(where, size):
    def own_loss(model, batch):
        with torch.autocast("cpu", enabled=where == "inside" or torch.is_autocast_enabled("cpu")):
            return loss(model, batch)

    model, exact = new_model(), new_model()
    train(exact, epsilon=math.inf, name="exact")
    settings = {"precision": "bf16"} if where == "argument" else {}
    with torch.autocast("cpu", enabled=where == "around"):
        training = dpsgd(model, loss=own_loss, epsilon=math.inf, physical_batch_size=size, **settings)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with reference.forward_passes(model) as passes:
            for _ in training:
                optimizer.step()
    assert 1e-5 < reference.relative_error(flat_gradient(model), flat_gradient(exact)) < 0.03
    assert size == 2 or set(passes) == {64}


def test_weights_in_float16_are_refused_before_the_charge():
    with pytest.raises(InputError, match=r"model\.float\(\)"):
        dpsgd(new_model().half())
    assert not ledger().path.exists()


def test_epochs_and_a_batch_size_publish_no_count():
    def published(num_units):
        (one,) = dpsgd(
            steps=None, epochs=2, sample_rate=None, batch_size=8, units=None, num_units=num_units
        ).statement()["mechanisms"]
        return one["sample_rate"], one["steps"]

    assert published(49) == published(50) == (0.16, 13)
    with pytest.raises(InputError, match="batch_size needs num_units"):
        published(None)
    with pytest.raises(InputError, match="steps or epochs, not both"):
        dpsgd(epochs=1)


@pytest.mark.parametrize(
    "changes", [{"sample_rate": 256 / 4321}, {"delta": 1 / 43210}, {"delta": 4321**-1.1}]
)
def test_a_rate_or_a_delta_with_the_digits_of_a_count_is_refused(changes):
    with pytest.raises(PrivacyRefusal, match="round number"):
        dpsgd(**changes)
    assert dpsgd(sample_rate=1 / 3, delta=2**-20)


def test_a_fresh_model_is_not_given_the_last_steps_of_another():
    model, steps = new_model(), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for steps in dpsgd(model):
        optimizer.step()
        if steps == 2:
            break
    with pytest.raises(PrivacyRefusal, match=r"3 of its 5 steps.*rerun=True"):
        list(dpsgd(new_model()))
    training = dpsgd(loaded := new_model())
    loaded.load_state_dict(model.state_dict())
    assert list(training) == [3, 4]


def test_no_statement_is_given_for_buffers_that_changed_after_the_loop():
    training = train(model := nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)).eval())
    assert training.statement()["epsilon"] == 1
    model.train()(X)
    with pytest.raises(PrivacyRefusal, match="running_mean changed"):
        training.statement()
    assert not model[1].running_mean.any()

"""A forward pass leaves nothing of the records in the model, or the model is refused."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from mixmin.errors import PrivacyRefusal
from mixmin.privacy.clipping import Clipper, check_model, clipped_gradient_sum
from tests.privacy.clipping import reference
from tests.privacy.clipping.oddities import SIZE, UNITS, Oddity, build, ids, lookup, loss

ENTRY_POINTS = [check_model, lambda *case: clipped_gradient_sum(*case, units=UNITS, clip_norm=1)]


@pytest.mark.parametrize("run", ENTRY_POINTS)
def test_max_norm_is_refused_before_it_rewrites_a_row(run):
    model, batch = build(lambda: lookup(max_norm=0.1))
    before = model.embed.weight.clone()
    with pytest.raises(PrivacyRefusal, match=r"parameter embed\.weight"):
        run(model, loss, batch)
    assert torch.equal(model.embed.weight, before)


WRITES = {
    "functional_max_norm": lambda m, x: functional.embedding(ids(x), m.table, max_norm=0.1),
    "through_data": lambda m, x: m.table.data[0].add_(1e-6 * x[0, 0]),
    "new_data": lambda m, x: setattr(m.table, "data", x[0].clone()),
    "new_parameter": lambda m, x: setattr(m, "table", nn.Parameter(x[0].clone())),
}


@pytest.mark.parametrize("run", ENTRY_POINTS)
@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_parameter_is_refused(write, trained, run):
    model, batch = build(lambda m, x: (WRITES[write](m, x), m.first(x))[1])
    model.table.requires_grad_(trained)
    with pytest.raises(PrivacyRefusal, match="wrote to the parameter table"):
        run(model, loss, batch)


def test_a_write_that_only_a_later_batch_triggers_is_refused():
    model, batch = build(lambda m, x: (m.vector.data.add_(x.max() > 50), m.first(x))[1])
    check_model(model, loss, batch)
    batch["x"][3] = 100
    with pytest.raises(PrivacyRefusal, match="parameter vector"):
        clipped_gradient_sum(model, loss, batch, units=UNITS, clip_norm=1)


def in_a_number(m, x):
    shift, m.memory = m.memory, m.memory + float(x.mean())
    return m.first(x - shift)


def in_a_tensor(m, x):
    shift = m.memory.clone()
    m.memory.add_(x.mean((0, 1)))
    return m.first(x - shift)


def in_a_list(m, x):
    m.memory["means"].append(x.mean())
    return m.first(x - sum(m.memory["means"][:-1]))


def from_the_first_batch(m, x):
    if not hasattr(m, "mean"):
        m.mean = x.mean(0)
    return m.first(x - m.mean)


MEMORIES = {
    in_a_number: 0.0,
    in_a_tensor: torch.zeros(SIZE),
    in_a_list: {"means": []},
    from_the_first_batch: 0,
}


@pytest.mark.parametrize("function", MEMORIES)
def test_what_an_attribute_remembers_of_one_unit_does_not_reach_the_next(function):
    start, batch = build(lambda: Oddity(function, memory=copy.deepcopy(MEMORIES[function])))
    batch["x"][0] += 20
    alone = [
        reference.unit_gradients(copy.deepcopy(start), loss, {"x": record[None]}, [0])
        for record in batch["x"]
    ]
    total = Clipper(start, loss, clip_norm=0.01, physical_batch_size=8).sum(
        np.arange(SIZE), reference.loader(batch)
    )
    expected = reference.clip_and_sum(torch.cat(alone), 0.01)
    assert reference.relative_error(total, expected) < 1e-4
    torch.testing.assert_close(start.memory, MEMORIES[function], rtol=0, atol=0)


@pytest.mark.parametrize("function", MEMORIES)
def test_a_model_that_remembers_fails_the_check(function):
    model, batch = build(lambda: Oddity(function, memory=copy.deepcopy(MEMORIES[function])).eval())
    with pytest.raises(PrivacyRefusal, match=r"remember nothing|depend on another's"):
        check_model(model, loss, batch)


def test_dropout_that_eval_does_not_switch_off_is_off_too():
    """Masks are drawn by position in the batch, from a generator that is no secret."""
    sums = [
        reference.flatten(clipped_gradient_sum(model, loss, batch, units=UNITS, clip_norm=1))
        for model, batch in map(build, [lambda m, x: functional.dropout(m.first(x)), lambda m, x: m.first(x)])
    ]
    torch.testing.assert_close(*sums)

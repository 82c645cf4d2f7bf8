"""Whatever a model does, the sum is that of a loop over units; and `check_model` says what it will cost."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from mixmin.errors import PrivacyRefusal
from mixmin.privacy.clipping import Clipper, check_model, clipped_gradient_sum
from tests.privacy.clipping import oddities, reference
from tests.privacy.clipping.oddities import FAST, MIXING, SIZE, SLOW, UNITS, Oddity, build, loss


@pytest.mark.parametrize("name", FAST)
def test_exact_in_one_pass(name):
    model, batch = build(FAST[name])
    assert check_model(model, loss, batch).obstacle is None
    assert reference.assert_exact(model, loss, batch, UNITS) == [len(UNITS)]


@pytest.mark.parametrize("name", SLOW)
def test_exact_without_a_rule(name):
    model, batch = build(SLOW[name])
    assert check_model(model, loss, batch).obstacle
    reference.assert_exact(model, loss, batch, UNITS)


@pytest.mark.parametrize("num_records", [2, 3, 4])
@pytest.mark.parametrize("name", ["sorted_by_python", "reversed", "time_first", "prototypes", "experts"])
def test_what_was_checked_on_one_batch_does_not_mislead_on_others(name, num_records):
    model, batch = build((FAST | SLOW)[name], num_records)
    batch["x"][:, 0, 0] = torch.arange(num_records)
    for _ in range(4):
        reference.assert_exact(model, loss, batch, range(num_records))
        batch = {"x": torch.randn_like(batch["x"])}


def test_a_table_with_a_row_for_each_record_is_not_taken_for_them():
    torch.manual_seed(0)
    model = Oddity(lambda m, x: m.first(m.table[:3]).index_select(0, x[:, 0, 0].long()))
    for order in [0, 1, 2], [2, 0, 0]:
        batch = {"x": torch.tensor(order).float()[:, None, None]}
        reference.assert_exact(model, loss, batch, range(3))


@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_records_is_refused_by_name(name):
    oddity, layer = MIXING[name]
    model, batch = build(oddity)
    for run in (check_model, partial(clipped_gradient_sum, units=UNITS, clip_norm=1)):
        with pytest.raises(PrivacyRefusal, match=f"{layer}.* (depend on another's|by the others)"):
            run(model, loss, batch)


@pytest.mark.parametrize("name", [name for name in MIXING if name != "scaled_by_frequency"])
@pytest.mark.parametrize("physical_batch_size", [2, 8])
def test_unchecked_it_gives_each_record_what_that_gets_alone(name, physical_batch_size):
    def alone(model, batch):
        return torch.cat([loss(model, {"x": record[None]}) for record in batch["x"]])

    model, batch = build(MIXING[name][0])
    clipper = Clipper(model, loss, clip_norm=0.01, physical_batch_size=physical_batch_size)
    expected = reference.clip_and_sum(reference.unit_gradients(model, alone, batch, UNITS), 0.01)
    assert reference.relative_error(clipper.sum(np.array(UNITS), reference.loader(batch)), expected) < 1e-4


def test_a_loss_that_mixes_records():
    def weighted(model, batch):
        weights = batch["x"].flatten(1).norm(dim=1)
        return loss(model, batch) * weights / weights.sum()

    model, batch = build(FAST["called_twice"])
    reference.assert_exact(model, loss, batch, UNITS)
    with pytest.raises(PrivacyRefusal, match="the loss"):
        check_model(model, weighted, batch)


def test_records_that_are_all_alike_do_not_vouch_for_a_model():
    model, batch = build(MIXING["detached_mean"][0])
    with pytest.raises(PrivacyRefusal, match="Centre"):
        clipped_gradient_sum(model, loss, {"x": torch.ones_like(batch["x"])}, units=UNITS, clip_norm=1)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "function", lambda m, x: m.first(m.layer(x - x.mean(1, True)))),
        lambda model: model.first.register_forward_hook(lambda *call: call[2].cumsum(1)),
        lambda model: model.first.weight.register_hook(torch.tril),
        lambda model: model.first.weight.requires_grad_(False),
    ],
    ids=["branch", "forward_hook", "parameter_hook", "frozen"],
)
def test_a_model_that_changes_between_calls(change):
    model, batch = build(lambda: Oddity(lambda m, x: m.first(m.layer(x)), layer=nn.BatchNorm1d(SIZE)).eval())
    reference.assert_exact(model, loss, batch, UNITS)
    change(model)
    reference.assert_exact(model, loss, batch, UNITS)


def test_a_branch_that_only_some_batches_take():
    model, batch = build(lambda m, x: m.first(x / x.max() if x.max() > 50 else x))
    reference.assert_exact(model, loss, batch, UNITS)
    batch["x"][1, 0, 0] = 100
    reference.assert_exact(model, loss, batch, UNITS)


def test_a_branch_that_only_a_record_that_is_not_finite_takes():
    model, batch = build(lambda m, x: m.first(x - x.nanmean(0) if x.isnan().any() else x))
    batch["x"][0] = torch.nan
    rows = reference.unit_gradients(model, loss, {"x": batch["x"][1:]}, range(SIZE - 1))
    actual = Clipper(model, loss, clip_norm=0.01, physical_batch_size=8).sum(
        np.arange(SIZE), reference.loader(batch)
    )
    assert reference.relative_error(actual, reference.clip_and_sum(rows, 0.01)) < 1e-4


def test_a_loss_that_is_made_anew_for_each_call_is_checked_once():
    model, batch = build(FAST["called_twice"])
    for _ in range(2):
        with reference.forward_passes(model) as passes:
            clipped_gradient_sum(model, lambda m, b: loss(m, b), batch, units=UNITS, clip_norm=1)
    assert passes == [len(UNITS)]


def test_a_loss_that_empties_its_batch():
    model, batch = build(FAST["called_twice"])
    reference.assert_exact(model, lambda m, b: loss(m, {"x": b.pop("x")}), batch, UNITS)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch cannot trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_model():
    model, batch = build(FAST["called_twice"])
    traced = Oddity(lambda m, x: m.layer(x), layer=torch.jit.trace(model, batch["x"]))
    reference.assert_exact(traced, loss, batch, UNITS)


def test_a_compiled_model():
    model, batch = build(FAST["bare_parameters"])
    reference.assert_exact(torch.compile(model, backend="aot_eager"), loss, batch, UNITS)


def test_only_the_parameters_that_stand_in_the_way_are_named():
    model, batch = build(SLOW["hook_on_a_view"])
    assert check_model(model, loss, batch).obstacle.endswith("(table)")


def test_dropout_keeps_the_fast_path_and_the_bound():
    model, batch = build(lambda: oddities.through(nn.Dropout()))
    assert check_model(model, loss, batch).obstacle is None
    for _ in range(2):
        with reference.forward_passes(model) as passes:
            total = clipped_gradient_sum(model, loss, batch, units=UNITS, clip_norm=1e-3)
    assert passes == [len(UNITS)]
    assert reference.flatten(total).norm() <= 1e-3 * len(np.unique(UNITS))
    one_unit = clipped_gradient_sum(model, loss, batch, units=[0] * len(UNITS), clip_norm=1e-3)
    assert float(reference.flatten(one_unit).norm()) == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize("frozen", [False, True])
def test_statistics_of_the_records_are_refused_and_never_kept(frozen):
    model, batch = build(lambda: oddities.through(nn.BatchNorm1d(SIZE).requires_grad_(not frozen)))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(PrivacyRefusal, match="BatchNorm1d"):
        check_model(model, loss, batch)
    Clipper(model, loss, clip_norm=1, physical_batch_size=8).sum(np.array(UNITS), reference.loader(batch))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_buffer_that_is_replaced_is_put_back():
    def remembers(m, x):
        m.last = x.mean(0)
        return m.first(x)

    model, batch = build(remembers)
    model.register_buffer("last", torch.zeros(SIZE, SIZE))
    with pytest.raises(PrivacyRefusal, match="buffer last"):
        check_model(model, loss, batch)
    Clipper(model, loss, clip_norm=1, physical_batch_size=8).sum(np.array(UNITS), reference.loader(batch))
    assert not model.last.any()


def test_a_wrong_rule_is_refused(monkeypatch):
    monkeypatch.setattr(
        "mixmin.privacy.clipping.rules._channel_shift", lambda _, outputs, n: outputs[:n, :, 0]
    )
    model, batch = build(FAST["group_norm"])
    with pytest.raises(PrivacyRefusal, match=r"layer\.bias differs from autograd's"):
        check_model(model, loss, batch)

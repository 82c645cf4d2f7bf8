"""However carelessly `DPSGD` is used, it gives out no more than was charged, and states all of it."""

import copy
import math
import subprocess
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest
import torch

from mixmin import InputError, PrivacyRefusal
from mixmin.cli import main
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.ledger import STEPS_TAKEN, DataSet
from tests.own_loop.small import UNITS, dpsgd, flat_gradient, ledger, loss, new_data, new_model, train

pytestmark = pytest.mark.slow


def counts():
    return [int(charge.fingerprint[STEPS_TAKEN]) for charge in ledger().charges("ward")]


def test_the_ledger_counts_a_step_before_the_gradient_is_set(monkeypatch):
    model = new_model()
    training = dpsgd(model)
    assert counts() == []
    assert [counts() for _ in islice(training, 2)] == [[1], [2]]

    steps = iter(dpsgd(model))
    next(steps)
    model.zero_grad()
    ledger().path.unlink()
    with pytest.raises(PrivacyRefusal, match="has changed in the ledger"):
        next(steps)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("taken", [0, 2, 5])
def test_going_round_twice_is_an_error(taken):
    training = dpsgd()
    list(islice(training, taken))
    with pytest.raises(PrivacyRefusal, match="not for each epoch"):
        iter(training)


def test_a_new_loop_goes_on_under_the_same_charge_with_a_key_that_is_never_stored(monkeypatch, capsys):
    keys, generate = [], SecretKey.generate
    monkeypatch.setattr(SecretKey, "generate", lambda: keys.append(generate()) or keys[-1])
    assert list(islice(dpsgd(num_units=None), 2)) == [0, 1]
    (before,), first_key = ledger().charges("ward"), keys[-1]
    assert main(["budget"]) == 0
    assert "2 steps taken" in capsys.readouterr().out

    resumed = dpsgd(num_units=None)
    assert (len(resumed), list(resumed), counts()) == (3, [2, 3, 4], [5])
    assert ledger().charges("ward")[0].fingerprint["expected_units"] == before.fingerprint["expected_units"]
    assert resumed.statement()["all_runs"]["epsilon"] <= 1
    assert keys[-1] != first_key
    assert not any(key.material in ledger().path.read_bytes() for key in (first_key, keys[-1]))


@pytest.mark.parametrize("change", [{"rerun": True}, {"epsilon": 2}, {"steps": 6}])
def test_other_settings_are_another_charge(change):
    list(islice(dpsgd(), 2))
    training = dpsgd(**change)
    assert len(list(training)) == change.get("steps", 5)
    assert len(counts()) == 2
    assert training.statement()["all_runs"]["epsilon"] > 1.4


def test_loops_and_copies_that_share_a_charge_share_its_steps():
    first = iter(dpsgd())
    next(first)
    resumed = dpsgd()
    second, third = iter(copy.copy(resumed)), iter(copy.deepcopy(resumed))
    given = [0, next(second)]
    for steps in first, third:
        with pytest.raises(PrivacyRefusal, match="rerun=True"):
            next(steps)
    given += second
    assert (given, counts()) == ([0, 1, 2, 3, 4], [5])


def test_a_shallow_copy_gets_no_steps_of_its_own():
    training = dpsgd()
    twin = copy.copy(training)
    list(training)
    with pytest.raises(PrivacyRefusal):
        list(twin)


def test_the_cap_refuses_before_anything_is_charged():
    list(dpsgd(lifetime_epsilon=1.2))
    with pytest.raises(PrivacyRefusal, match="lifetime_epsilon"):
        dpsgd()
    assert counts() == [5]


def test_the_unit_is_pinned_and_shared_with_runs():
    training = dpsgd()
    list(training)
    with pytest.raises(PrivacyRefusal, match="different units"):
        dpsgd(units=None)
    first = ledger().charges("ward")[0]
    ledger().charge(DataSet("ward", "patient", 0.2, 1e-5), replace(first, stage="finetune"))
    list(dpsgd())
    with pytest.raises(PrivacyRefusal, match="'patient'"):
        dpsgd(data=new_data() | {"doctor": UNITS}, units="doctor")
    with pytest.raises(PrivacyRefusal, match=r"split\.test"):
        ledger().quote(DataSet("ward", "patient", 0.3, 1e-5), "", first.queries)


@pytest.mark.parametrize(
    ("again", "epsilon"),
    [(lambda model: model, 2), (torch.nn.Sequential, 2), (copy.deepcopy, 2), (lambda _: new_model(), 1)],
    ids=["same", "wrapped", "copied", "new"],
)
def test_a_model_that_we_have_trained_brings_its_lineage(again, epsilon):
    train(model := new_model())
    model = again(model)
    assert train(model).statement()["epsilon"] == epsilon
    stated = train(model, name="clinic", units=[f"other {unit}" for unit in UNITS]).statement()
    assert (stated["epsilon"], [one["epsilon"] for one in stated["starts_from"]]) == (1, [epsilon])


def test_weights_that_were_put_back_owe_nothing():
    train(model := new_model())
    model.load_state_dict(new_model().state_dict())
    assert train(model).statement()["starts_from"] == []


def test_a_baseline_is_outside_the_total_and_no_start_for_a_private_loop():
    stated = train(model := new_model(), epsilon=math.inf, num_units=None).statement()
    assert (stated["private"], stated["epsilon"], ledger().total("ward")) == (False, None, None)
    with pytest.raises(PrivacyRefusal, match="without privacy"):
        dpsgd(model)


def test_unfreezing_stops_the_loop_and_loses_no_step():
    model = new_model()
    model[0].requires_grad_(False)
    steps = iter(dpsgd(model))
    next(steps)
    model.requires_grad_(True)
    with pytest.raises(InputError, match="other parameters"):
        next(steps)
    assert list(dpsgd(model)) == [1, 2, 3, 4]


def test_zeroing_the_gradient_before_the_step_is_noticed(caplog):
    train(new_model())
    assert not caplog.text
    model = new_model()
    with pytest.raises(InputError, match=r"zero_grad\(\) before step\(\)"):  # noqa: PT012
        for _ in dpsgd(model):
            model.zero_grad()


def test_backward_inside_the_loop_is_refused_and_works_again_after_it():
    model = new_model()
    for _ in dpsgd(model, steps=2):
        noisy = flat_gradient(model)
        with pytest.raises(PrivacyRefusal, match="without noise"):
            loss(model, new_data()).mean().backward()
        assert flat_gradient(model).equal(noisy)
    loss(model, new_data()).mean().backward()
    assert not flat_gradient(model).equal(noisy)


def test_a_loop_that_was_left_early_is_known_by_weights_that_are_loaded_late():
    model = new_model()
    for _ in dpsgd(model):
        torch.optim.SGD(model.parameters(), 0.1).step()
        break
    training = dpsgd(other := new_model(seed=1), steps=1)
    other[0].load_state_dict(model[0].state_dict())
    list(training)
    assert training.statement()["epsilon"] == 2


def test_the_weights_of_any_step_bring_their_lineage():
    model, saved = new_model(), []
    for _ in dpsgd(model, epsilon=8):
        torch.optim.SGD(model.parameters(), 0.1).step()
        saved.append(copy.deepcopy(model))
    assert [dpsgd(one).statement()["epsilon"] for one in saved] == [9] * 5


def test_a_statement_is_of_the_model_as_it_is_now():
    first = train(model := new_model())
    train(model, epsilon=8)
    assert first.statement()["epsilon"] == 9
    assert first.statement()["all_runs"]["epsilon"] >= ledger().total("ward").epsilon
    train(model, epsilon=math.inf)
    with pytest.raises(PrivacyRefusal, match="without privacy"):
        first.statement()


def test_two_ranks_equal_one(tmp_path, fixed_key):
    from tests.own_loop.on_two_ranks import both

    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run(
        [*launch, "-m", "tests.own_loop.on_two_ranks", tmp_path], check=True, cwd=Path(__file__).parents[2]
    )
    assert counts() == [5]
    alone = both(tmp_path / "alone", 0)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), alone)

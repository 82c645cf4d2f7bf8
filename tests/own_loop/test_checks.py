import math

import pytest
import torch

from mixmin import InputError, PrivacyRefusal
from tests.own_loop.small import dpsgd, ledger, new_data, new_model, train


def other_data():
    return new_data() | {"x": -new_data()["x"]}


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"delta": 1 / 20}, "not below 1 / the number of units"),
        ({"num_units": 100}, "too high"),
        ({"num_units": 5}, "too low"),
        ({"units": [0, 1] * 25, "num_units": None}, "handful"),
    ],
)
def test_what_the_number_of_units_rules_out_is_refused_unless_nothing_is_promised(changes, complaint):
    with pytest.raises((InputError, PrivacyRefusal), match=complaint):
        dpsgd(**changes)
    assert not ledger().charges("ward")
    dpsgd(epsilon=math.inf, **changes)


def test_one_data_set_has_one_name():
    made_before = dpsgd(name="Ward")
    train(new_model())
    with pytest.raises(PrivacyRefusal, match="another spelling of 'ward'"):
        list(made_before)
    with pytest.raises(PrivacyRefusal, match="another spelling of 'ward'"):
        dpsgd(data=other_data(), name="WARD.")
    with pytest.raises(PrivacyRefusal, match="these records under the name 'ward'"):
        dpsgd(name="clinic")
    train(new_model(), data=other_data(), name="clinic")


def test_a_loop_that_wipes_its_gradients_stops_with_steps_left():
    training = dpsgd(model := new_model(), steps=9)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(InputError, match="zero_grad"):
        [(optimizer.zero_grad(), optimizer.step()) for _ in training]
    training = dpsgd(model, steps=9)
    assert len([(optimizer.step(), optimizer.zero_grad()) for _ in training]) == 5
    assert len(ledger().charges("ward")) == 1


def test_the_unit_is_the_person_unless_it_is_said_otherwise():
    data = new_data() | {"patient_id": torch.arange(50) // 2}
    with pytest.raises(InputError, match="'patient_id' seems to say"):
        dpsgd(data=data, units=...)
    with pytest.raises(InputError, match="look alike"):
        dpsgd(units=[f"{letter}{number}" for number in range(25) for letter in "Pp"])
    assert dpsgd(data=data, units=None).statement()["unit"] == "record"

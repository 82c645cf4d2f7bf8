import numpy as np
import torch

from mixmin.privacy.dp_sgd import UnitExamples
from mixmin.privacy.keys import tag_units
from mixmin.training.padding import cut_inputs_by_unit


def widths(lengths, owners):
    """By unit, as a step loads it. No token may be lost."""
    tokens = (torch.arange(64) < torch.tensor(lengths)[:, None]).long()
    whole = UnitExamples(
        tag_units(map(str, set(owners))), np.array(owners), lambda rows, _: {"inputs": tokens[rows]}
    )
    examples, found, total = cut_inputs_by_unit(whole, lambda inputs: inputs.sum(1)), {}, 0
    for units, load in examples.parts(np.arange(len(owners)), np.empty((len(owners), 0))):
        inputs = load(np.arange(len(units)))["inputs"]
        found |= dict.fromkeys(units.tolist(), inputs.shape[1])
        total += int(inputs.sum())
    assert total == sum(lengths)
    return found


def test_a_units_width_follows_from_its_own_records():
    assert widths([3, 20, 9], [0, 0, 1]) == {0: 24, 1: 12}
    assert widths([3, 20, 9, 64, 1], [0, 0, 1, 2, 3]) == {0: 24, 1: 12, 2: 64, 3: 8}

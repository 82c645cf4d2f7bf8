"""Google's dp-accounting, given no more than a reader of privacy.json has."""

import dp_accounting
from dp_accounting.pld import PLDAccountant


def tight_epsilon(mechanisms, delta, about=1):
    accountant = PLDAccountant(value_discretization_interval=about / 2000)
    for one in mechanisms:
        step = dp_accounting.GaussianDpEvent(one["noise_multiplier"])
        if one["sample_rate"] < 1:
            step = dp_accounting.PoissonSampledDpEvent(one["sample_rate"], step)
        accountant.compose(step, one["steps"])
    return accountant.get_epsilon(delta)


def epsilon_of_statement(stated):
    readers = {
        "weights": ("weights", "train", "all"),
        "finetune": ("finetune", "train", "all"),
        "test": ("test", "all"),
    }
    return max(
        tight_epsilon([one for one in stated["mechanisms"] if one["partition"] in names], stated["delta"])
        for names in readers.values()
    )

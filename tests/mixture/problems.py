"""Small problems whose true mixture is known, and a way to watch the learner on them."""

import numpy as np
from scipy.special import log_softmax

from mixmin.mixture import descend, exact_optimum, mixture_loss, plan_learner
from mixmin.privacy.keys import SecretKey

MU = 0.268
"""About ε = 1 at δ = 1e-5."""
RULES = [("label", "adaptive"), ("sequence", "adaptive"), ("label", "published"), ("sequence", "published")]


def labels(truth, num_records, seed=0):
    """[records, k]: each source has its own chances for five classes, and the label follows their mixture."""
    rng = np.random.default_rng(seed)
    log_chances = log_softmax(3 * rng.normal(size=(num_records, len(truth), 5)), axis=2)
    below = np.einsum("rkc,k->rc", np.exp(log_chances), truth).cumsum(axis=1)[:, :-1]
    return log_chances[np.arange(num_records), :, (below < rng.random((num_records, 1))).sum(axis=1)]


def texts(truth, num_records, seed=0):
    """[records, k]: far below 0, and tens of nats better under the source that wrote the text."""
    rng = np.random.default_rng(seed)
    cells = 5 * rng.normal(size=(num_records, len(truth))) - rng.uniform(500, 5000, (num_records, 1))
    cells[np.arange(num_records), rng.choice(len(truth), num_records, p=truth)] += 25
    return cells


def sparse_truth(num_sources):
    return np.pad([0.6, 0.3, 0.1], (0, num_sources - 3))


def leftover(cells):
    """A function from weights to their excess loss, as a share of uniform's."""
    least = mixture_loss(exact_optimum(cells), cells)
    uniform = mixture_loss(np.full(cells.shape[-1], 1 / cells.shape[-1]), cells)
    return lambda weights: (mixture_loss(weights, cells) - least) / (uniform - least)


def planned(shape, likelihood, rule, mu=MU, num_units=200):
    """The public arguments of `descend` and `step_rule`, for weights of `shape`."""
    common = {"num_units": num_units, "likelihood": likelihood, "rule": rule}
    mechanism = plan_learner(mu, num_outputs=shape[0], num_sources=shape[1], **common)
    return common | {"mechanism": mechanism, "prior": np.ones(shape)}


def watch(cells, units, public, seed=0):
    """The weights, and [steps, outputs, k] noisy sums."""
    sums = []
    key = SecretKey.insecure(seed)
    weights = descend(cells, units, key=key, observer=lambda _, noisy: sums.append(noisy.copy()), **public)
    return weights, np.array(sums)

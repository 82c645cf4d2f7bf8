import json

import numpy as np
import pytest

import mixmin
from mixmin.mixture import descend, plan_learner
from mixmin.mixture.priors import starting_weights
from mixmin.privacy.keys import SecretKey
from mixmin.runs.run import open_run
from mixmin.tasks.modalities.text import selection
from tests.text.tiny import PRIVATE_TOPIC, write_run

PRIOR = np.array([[0.7, 0.2, 0.05, 0.05]])


def learn(counts, units, mu):
    """The weights, and the sum that was released."""
    kind, sums = {"likelihood": "sequence", "rule": "tokens", "num_units": len(set(units))}, []
    mechanism = plan_learner(mu, num_outputs=1, num_sources=4, **kind)
    with np.errstate(divide="ignore"):
        scores = np.log(counts)[:, None]
    key, note = SecretKey.insecure(0), lambda _, noisy: sums.append(noisy)
    return descend(scores, units, mechanism=mechanism, key=key, prior=PRIOR, observer=note, **kind), sums


@pytest.mark.parametrize("mu", [0.3, np.inf])
def test_the_weights_are_the_frequencies(mu):
    frequencies = [0.4, 0.1, 0.5, 0]
    counts = np.random.default_rng(0).multinomial(200, frequencies, 2000)
    np.testing.assert_allclose(learn(counts, np.arange(2000), mu)[0][0], frequencies, atol=0.01)


def test_a_user_who_repeats_one_token_moves_the_sum_by_the_clip_norm():
    counts = np.array([[5, 1, 1, 0], [2, 2, 0, 1], *[[0, 0, 0, 10**6]] * 50])
    units = np.minimum(np.arange(len(counts)), 2)
    (everyone,), (others,) = (learn(counts[:end], units[:end], 1)[1] for end in (None, 2))
    np.testing.assert_allclose(everyone - others, [[0, 0, 0, 1]], atol=1e-6)


def test_pretraining_gets_the_windows_with_the_private_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "_MAX_SOURCES", 30)
    privacy = {"epsilon": 4, "delta": 1e-5, "ledger": "ledger.sqlite", "insecure_seed": 0}
    path = write_run(
        tmp_path, mixture={"rule": "tokens"}, split={"weights": 0.5}, privacy=privacy, pretrain={"steps": 3}
    )
    released = json.loads((mixmin.run(path) / "weights.json").read_text())
    assert len(released["weights"]["all"]) == 30
    assert released["by_set"][PRIVATE_TOPIC] > 0.7
    with open_run(path) as run:
        [domain] = run.task.public.domains_for(starting_weights(run.config.mixture, run.task.sources))
    assert len(set(domain.starts)) == len(domain) == 3 * 32
    assert domain.tokens_by_set.min() > 0.15 * domain.tokens_by_set.sum()

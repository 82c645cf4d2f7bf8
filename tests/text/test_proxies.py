import math
from collections import Counter

import numpy as np
import pytest

from mixmin.errors import InputError, PrivacyRefusal
from mixmin.runs.run import open_run
from proxies.ngram import NgramProxies
from proxies.text import PAD
from tests.text.tiny import PRIVATE_TOPIC, TINY_GPT2, TOPICS, mail
from tests.tiny import configure

VOCAB_SIZE = 7

OWN_PROXIES = """
from proxies.ngram import NgramProxies

def unigrams(vocab_size):
    return NgramProxies(vocab_size, order=1)

class Centred(NgramProxies):
    def log_likelihoods(self, windows):
        scores = super().log_likelihoods(windows)
        return scores - scores.mean(axis=0)

class Transposed(NgramProxies):
    def log_likelihoods(self, windows):
        return super().log_likelihoods(windows).T
"""


def random_windows(rng, count, highest=VOCAB_SIZE):
    windows = rng.integers(highest, size=(count, 6))
    return np.where(np.arange(6) < rng.integers(2, 7, (count, 1)), windows, PAD)


def ngrams(windows, size):
    rows = [[token for token in row if token != PAD] for row in windows.tolist()]
    return [tuple(row[end - size : end]) for row in rows for end in range(max(size, 2), len(row) + 1)]


def chance(ngram, source, everything, smoothing):
    counts = Counter(ngrams(source, len(ngram)))
    seen = sum(count for other, count in counts.items() if other[:-1] == ngram[:-1])
    if len(ngram) > 1:
        return (counts[ngram] + smoothing * chance(ngram[1:], source, everything, smoothing)) / (
            seen + smoothing
        )
    pooled = ngrams(everything, 1)
    below = (pooled.count(ngram) + 0.5) / (len(pooled) + 0.5 * VOCAB_SIZE)
    return (counts[ngram] + VOCAB_SIZE * below) / (seen + VOCAB_SIZE)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_ngrams_equal_a_loop_over_tokens(order):
    rng = np.random.default_rng(order)
    sources, scored = [random_windows(rng, 20, 5), random_windows(rng, 3, 6)], random_windows(rng, 8)
    fitted, proxies = (NgramProxies(VOCAB_SIZE, order=order, smoothing=2.5) for _ in range(2))
    fitted.fit(sources)
    proxies.load_state_dict(fitted.state_dict())
    expected = [
        [
            sum(
                math.log(chance(tuple(row[max(end - order, 0) : end]), source, np.concatenate(sources), 2.5))
                for end in range(2, len(row) + 1 - row.count(PAD))
            )
            for source in sources
        ]
        for row in scored.tolist()
    ]
    np.testing.assert_allclose(proxies.log_likelihoods(scored), expected, rtol=1e-5)


def test_the_chances_of_all_continuations_add_up_to_one():
    proxies = NgramProxies(VOCAB_SIZE, order=3, smoothing=1)
    proxies.fit([random_windows(np.random.default_rng(seed), 30, 5) for seed in range(3)])
    every = np.indices((1, VOCAB_SIZE, VOCAB_SIZE, VOCAB_SIZE)).reshape(4, -1).T
    np.testing.assert_allclose(np.exp(proxies.log_likelihoods(every)).sum(axis=0), 1, rtol=1e-5)


@pytest.mark.parametrize(
    "proxies",
    [{}, {"kind": "transformer", "steps": 25, "args": TINY_GPT2}, {"kind": "own.py:unigrams"}],
    ids=["ngram", "transformer", "factory"],
)
def test_each_text_is_likeliest_under_its_own_topic(fresh, proxies):
    (fresh.parent / "own.py").write_text(OWN_PROXIES)
    if "py" in proxies.get("kind", ""):
        proxies = {"kind": str(fresh.parent / proxies["kind"])}
    with open_run(configure(fresh, proxies=proxies, mixture__rule="adaptive")) as run:
        best = run.task.score(run.private_data.records)[:, 0].argmax(axis=1)
        on_topic = [row["text"].split()[0] in TOPICS[PRIVATE_TOPIC].split() for row in mail()]
        expected = np.where(on_topic, PRIVATE_TOPIC, "sailing")
        assert np.mean(np.array(run.task.sources.names)[best] == expected) > 0.98


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [("Centred", PrivacyRefusal, "other scores in a batch"), ("Transposed", InputError, "must give")],
)
def test_a_faulty_proxy_is_refused(fresh, name, error, message):
    (fresh.parent / "own.py").write_text(OWN_PROXIES)
    config = configure(fresh, proxies__kind=f"{fresh.parent / 'own.py'}:{name}")
    with open_run(config) as run, pytest.raises(error, match=message):
        run.task.score(run.private_data.records)

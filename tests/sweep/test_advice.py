import numpy as np
import pytest

from mixmin import learn_mixture
from mixmin.advice import advice_in_words, advise, expected_progress
from mixmin.cli import main
from mixmin.config.schema import Config
from mixmin.data.sources import Sources
from mixmin.privacy.accounting import budget_mu
from tests import tiny
from tests.mixture import problems


def setting(num_units, names="abcdefgh", **sections):
    config = {
        "task": "binary",
        "output": "run",
        "private": {"name": "any", "path": "nowhere", "classes": ["target"], "num_units": num_units},
        "public": {"any": {"path": "nowhere"}},
        "privacy": {"epsilon": 1, "delta": 1e-5},
        "model": {"name": "resnet9"},
    }
    sources = Sources.unsized(["target"], list(names), np.ones((1, len(names)), dtype=bool))
    return Config.model_validate(config | sections), sources, "label"


def words(*positional, **sections):
    return " ".join(advice_in_words(*setting(*positional, **sections)))


@pytest.mark.parametrize(
    ("likelihood", "make", "num_units"),
    [
        ("label", problems.labels, 20),
        ("label", problems.labels, 1000),
        ("sequence", problems.texts, 4),
        ("sequence", problems.texts, 300),
    ],
)
def test_the_forecast_is_near_what_the_learner_does(likelihood, make, num_units):
    population = make(problems.sparse_truth(16), 1500)
    leftover, terms = problems.leftover(population), {"epsilon": 1, "delta": 1e-5, "likelihood": likelihood}
    learned = [
        learn_mixture(population[seed:][:num_units], num_units=num_units, insecure_seed=seed, **terms).weights
        for seed in range(10)
    ]
    forecast = expected_progress(1 / (budget_mu(1, 1e-5) * num_units), 16, likelihood, informed=False)
    assert forecast == pytest.approx(1 - np.mean([leftover(weights) for weights in learned]), abs=0.2)


def test_more_units_need_a_smaller_share_and_at_last_none_of_the_budget():
    few, some, many = (advise(*setting(count), count) for count in (50, 1000, 200_000))
    assert (few.is_learnable, some.is_learnable, many.is_learnable) == (False, True, True)
    assert (some.best.composition, many.best.composition) == ("sequential", "parallel")
    assert some.best.share > many.best.share
    assert some.configured.finetuning_noise == pytest.approx(0.8 / 0.6)


def test_each_case_gets_its_own_words():
    assert "needs private.num_units" in words(None)
    assert "nothing to learn" in words(1000, "a")
    assert "--mixture.method uniform" in words(50)
    assert "--mixture.prior by_name" in words(1000, ["target", "other"], mixture={"prior": "uniform"})
    assert "--mixture.prior by_name" not in words(1000)
    assert "--mixture.method fixed --mixture.prior by_name," in words(500, ["target", "other"])
    assert "This config" not in words(1000, mixture={"method": "uniform"})
    assert "can be learned" in words(5, privacy={"epsilon": "inf", "delta": 1e-5})
    assert "can be learned" in words(10**6, split={"weights": 0.001, "test": 0.995})


def test_check_gives_the_same_advice_whatever_the_private_data_is(config, capsys):
    def advice(*flags):
        assert main(["check", "--config", str(config), *flags]) == 0
        return next(part for part in capsys.readouterr().out.split("\n\n") if "Recommended" in part)

    first = advice()
    tiny.write_private(config.parent / "private.parquet", num_units=20, seed=5)
    flags = first.partition("Recommended: ")[2].split()[:4]
    assert advice() == first
    assert "This config" not in advice(*flags)

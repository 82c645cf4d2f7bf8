"""`split.weights: auto`."""

import pytest

import mixmin
from mixmin.cli import main
from mixmin.learn_weights import learn_weights
from mixmin.privacy.plan import run_epsilon
from mixmin.runs import share
from mixmin.runs.run import open_run
from tests.tiny import configure, write_private

QUICK = {"split__weights": "auto", "proxies": {"kind": "probe"}, "finetune__sample_rate": 1}


@pytest.fixture
def choose(monkeypatch):
    return lambda value: monkeypatch.setattr(share, "choose_share", lambda *_: value)


@pytest.mark.parametrize("composition", ["parallel", "sequential"])
def test_it_is_resolved_once_although_a_later_forecast_differs(fresh, charges, choose, composition):
    config = configure(fresh, privacy__composition=composition, **QUICK)
    with open_run(
        configure(fresh, privacy__composition=composition, **QUICK | {"split__weights": 0.35})
    ) as run:
        expected = run.plan.queries
    choose(0.35)
    learn_weights(config)
    choose(0.1)
    mixmin.run(config)
    mixmin.run(config)
    spent = [query for charge in charges() for query in charge.queries]
    assert spent == expected
    assert 0.99 < run_epsilon(spent, 1e-5) <= 1


def test_a_model_is_not_reused_beside_weights_with_another_share(fresh, charges, choose):
    """Without pretraining the backbone stays the same, so only the share tells the two plans apart."""
    settings = QUICK | {"privacy__composition": "sequential", "pretrain__steps": 0}
    choose(0.1)
    mixmin.run(configure(fresh, **settings))
    choose(0.9)
    mixmin.run(configure(fresh, mixture__prior="uniform", **settings), rerun=True)
    assert [charge.stage for charge in charges()] == 2 * ["learn_weights", "finetune"]
    assert run_epsilon([query for charge in charges()[2:] for query in charge.queries], 1e-5) <= 1


def test_check_names_the_same_share_whatever_the_private_data_is(fresh, charges, capsys):
    def said(*flags):
        assert main(["check", "--config", str(fresh), "--proxies", "{kind: probe}", *flags]) == 0
        return next(line for line in capsys.readouterr().out.splitlines() if "auto" in line)

    first = said()
    write_private(fresh.parent / "private.parquet", num_units=150, seed=5)
    assert said() == first
    assert first.endswith("% of μ².")
    assert charges() == []


@pytest.mark.in_parallel
def test_a_private_sweep_is_priced_with_the_share(fresh, charges, choose):
    choose(0.35)
    flags = ["--split", "{weights: auto, validation: 0.1}", "--proxies", "{kind: probe}"]
    flags += ["--finetune.sample_rate", "1", "--grid", "finetune.steps=3,4", "--on-private", "--yes"]
    assert main(["sweep", "--config", str(fresh), *flags]) == 0
    assert charges()[0].queries[0].interval.share == pytest.approx(0.35)


def test_it_keeps_a_budget_that_is_given_as_an_attack_accuracy(fresh, choose):
    choose(0.5)
    privacy = {"attack_accuracy": 0.6, "composition": "sequential", "epsilon": None}
    with open_run(
        configure(fresh, **QUICK, **{f"privacy__{key}": one for key, one in privacy.items()})
    ) as run:
        assert run_epsilon(run.plan.queries, 1e-5) == pytest.approx(run.config.privacy.epsilon, rel=0.01)


def test_mistakes_are_named(fresh):
    with pytest.raises(mixmin.InputError, match=r"a number as split\.weights"):
        learn_weights(configure(fresh, **QUICK), scores="scores.csv")
    for value in ("automatic", 0, 1, float("nan"), None):
        with pytest.raises(mixmin.InputError, match=r"split\.weights: .*auto"):
            configure(fresh, split__weights=value)

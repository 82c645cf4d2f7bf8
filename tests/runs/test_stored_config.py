"""A folder keeps the defaults that it was charged with, and a new one gets today's."""

import json
import shutil

import pytest

import mixmin
from mixmin.config import defaults
from mixmin.errors import Outdated
from mixmin.finetune import finetune
from mixmin.learn_weights import learn_weights
from mixmin.pretrain import pretrain
from mixmin.privacy.ledger import Ledger
from mixmin.privacy.plan import run_epsilon
from mixmin.runs.planning import plan_of, stated_epsilon, with_derived_epsilon
from tests.tables.wards import write_run
from tests.tiny import configure


@pytest.fixture
def path(tmp_path):
    return write_run(tmp_path, count=400, privacy={"epsilon": 1, "delta": 1e-5})


def stored(folder):
    return json.loads((folder / "private/config/release.json").read_text())["settings"]


def stages(path):
    return [charge.stage for charge in Ledger(path.with_name("ledger.sqlite")).charges("stays")]


def move_a_default(monkeypatch):
    monkeypatch.setitem(defaults.DEFAULTS, "finetune.steps", defaults.Default((), lambda config: 7))


def test_the_shortest_config_shares_the_budget_by_a_forecast(path):
    statement = json.loads((mixmin.run(path) / "privacy.json").read_text())
    assert {one["partition"] for one in statement["mechanisms"]} <= {"train", "all"}
    assert stored(path.with_name("run"))["split.weights"] == "auto"


def test_a_default_that_moves_costs_nothing_and_reaches_new_folders(path, monkeypatch):
    learn_weights(path)
    move_a_default(monkeypatch)
    mixmin.run(path)
    mixmin.run(path)
    assert stages(path) == ["learn_weights", "finetune"]
    mixmin.run(configure(path, output=str(path.with_name("new"))))
    assert [stored(path.with_name(name))["finetune.steps"] for name in ("run", "new")] == [50, 7]


def test_a_key_that_is_taken_out_holds_until_the_user_pays_again(path):
    mixmin.run(configure(path, finetune__steps=9))
    mixmin.run(path)
    assert (len(stages(path)), stored(path.with_name("run"))["finetune.steps"]) == (2, 9)
    mixmin.run(path, rerun=True)
    assert (len(stages(path)), stored(path.with_name("run"))["finetune.steps"]) == (4, 50)


def test_a_change_that_is_refused_is_not_stored(path):
    mixmin.run(path)
    with pytest.raises(Outdated, match=r"finetune\.clip_norm"):
        mixmin.run(configure(path, finetune__clip_norm=3))
    mixmin.run(path)
    assert len(stages(path)) == 2


def test_a_machine_with_other_defaults_pretrains_as_the_weights_say(path, monkeypatch):
    learn_weights(path)
    here, there = path.with_name("run") / "release", path.with_name("there") / "release"
    shutil.copytree(here, there)
    with monkeypatch.context() as patch:
        patch.setitem(defaults.DEFAULTS, "pretrain.steps", defaults.Default((), lambda config: 7))
        pretrain(
            configure(path, output=str(there.parent), privacy__ledger=str(path.with_name("none.sqlite")))
        )
    shutil.copytree(there, here, dirs_exist_ok=True)
    assert finetune(path).is_dir()


def test_a_flag_that_no_charge_covers_is_not_stored(path):
    mixmin.run(path)
    finetune(configure(path, proxies__steps=50))
    mixmin.run(path)
    assert len(stages(path)) == 2


def test_a_derived_epsilon_is_never_stated_below_what_was_charged(path):
    config = configure(path, privacy__attack_accuracy=0.6)
    sampled = configure(path, privacy__attack_accuracy=0.6, split__weights=0.2, finetune__sample_rate=0.25)
    queries = plan_of(with_derived_epsilon(sampled)).queries
    assert config.privacy.epsilon < run_epsilon(queries, 1e-5) <= stated_epsilon(config, queries)

import json
import shutil
from collections import Counter

import pytest

import mixmin
from mixmin.cli import main
from mixmin.privacy.keys import tag_units
from mixmin.privacy.ledger import Ledger
from mixmin.privacy.selection import choose_best
from mixmin.privacy.statement import round_up
from mixmin.runs.run import open_run
from mixmin.storage import digest_files
from mixmin.tasks.supervised.task import SupervisedTask
from mixmin.training.private import train_privately
from tests import tiny
from tests.second_accountant import epsilon_of_statement, tight_epsilon

pytestmark = pytest.mark.slow

RATES = ("--grid", "finetune.learning_rate=300,0.01")
PAY = ("--on-private", "--yes")


def ledger(config):
    return Ledger(config.parent / "ledger.sqlite")


def charged(config):
    return Counter(charge.stage for charge in ledger(config).charges("tiny"))


def released(config, name):
    return json.loads((config.parent / "run" / "release" / name).read_text())


def require_an_honest_statement(config):
    """It lists what the ledger has, and another accountant gets its ε from it."""
    stated = released(config, "privacy.json")
    in_ledger = [query.mechanism for charge in ledger(config).charges("tiny") for query in charge.queries]
    assert sorted(one["noise_multiplier"] for one in stated["mechanisms"]) == sorted(
        one.noise_multiplier for one in in_ledger
    )
    choice = [one for one in stated["mechanisms"] if one["partition"] == "validation"]
    for epsilon in (epsilon_of_statement(stated), tight_epsilon(choice, stated["delta"])):
        assert 0.97 * stated["epsilon"] < epsilon <= stated["epsilon"]
    return stated


def test_the_winner_is_released_under_a_statement_that_covers_all_candidates(config, sweep, capsys):
    arguments = (*RATES, "finetune.sample_rate=0.5,1", *PAY)
    assert sweep(*arguments) == 0
    printed, progress = capsys.readouterr()
    assert charged(config) == {"learn_weights": 1, "finetune": 4, "select": 1}
    assert progress.count("The backbone has been pretrained already") == 3

    stated, release = require_an_honest_statement(config), config.parent / "run" / "release"
    assert stated["epsilon"] > 2
    assert stated["num_candidates"] == 4
    assert released(config, "model/privacy.json") == stated
    assert f"The price: ε = {stated['epsilon']:g} " in printed
    assert f"will total ε = {round_up(ledger(config).total('tiny').epsilon):g} " in printed
    choice = released(config, "selection.json")
    assert choice["winner"] == choice["totals"].index(min(choice["totals"]))
    rate, sampled = ("300", "0.01")[choice["winner"] // 2], ("0.5", "1")[choice["winner"] % 2]
    assert f"The best: --finetune.learning_rate {rate} --finetune.sample_rate {sampled}" in printed
    compared = list((config.parent / "run" / "private" / "sweep").glob("model-*/release/model"))
    compared.sort(key=lambda path: path.stat().st_mtime_ns)
    model = digest_files(release / "model" / "model.safetensors")
    assert [digest_files(path / "model.safetensors") for path in compared].index(model) == choice["winner"]
    card = (release / "README.md").read_text()
    assert "the best of 4 candidates" in card
    assert f"(ε = {stated['epsilon']:g}," in card
    assert "(ε = 1," not in card
    names = {
        "README.md",
        "backbone",
        "model",
        "privacy.html",
        "privacy.json",
        "selection.json",
        "weights.json",
    }
    assert {path.name for path in release.iterdir()} == names
    assert set(choice) == {"format", "winner", "totals", "noise"}

    before = digest_files(release)
    assert sweep(*arguments[:-1]) == 0, "what is paid for needs no confirmation"
    # The ordinary stages would find the winner's charges, and state those alone.
    for command in ("run", "learn_weights", "pretrain", "finetune"):
        for more in ([], ["--rerun"]):
            assert main([command, "--config", str(config), *more]) == 3
    assert main(["evaluate", "--config", str(config), "--release", "--evaluation.resamples", "100"]) == 3
    assert digest_files(release) == before
    assert charged(config).total() == 6
    assert main(["evaluate", "--config", str(config), "--evaluation.resamples", "100"]) == 0


def test_candidates_that_divide_the_units_differently_are_stated_as_sharing_them(config, sweep):
    assert sweep("--grid", "split.weights=0.1,0.4", "mixture.method=learned,uniform", *PAY) == 0
    assert charged(config) == {"learn_weights": 2, "finetune": 3, "select": 1}
    stated = require_an_honest_statement(config)
    assert {one["partition"] for one in stated["mechanisms"]} == {"train", "validation"}


def test_the_winner_is_chosen_on_units_that_nothing_else_reads(config, sweep, monkeypatch):
    seen = {"losses": set(), "score": set()}
    for name in ("losses", "score"):
        original = getattr(SupervisedTask, name)

        def spy(*arguments, name=name, original=original):
            seen[name] |= set(arguments[-1].ids)
            return original(*arguments)

        monkeypatch.setattr(SupervisedTask, name, spy)
    trained, train = set(), train_privately
    monkeypatch.setattr(
        "mixmin.runs.training.train_privately",
        lambda self, examples, *others, **named: (
            trained.update(tag.tobytes() for tag in examples.tags),
            train(self, examples, *others, **named),
        ),
    )
    assert sweep("--grid", "privacy.composition=parallel,sequential", *PAY) == 0
    with open_run(config) as run:
        validation = set(run.partition(run.private_data.records, "validation").ids)
        test = set(run.test_records().ids)
    assert seen["losses"] == validation
    assert seen["score"]
    assert not validation & (test | seen["score"])
    assert trained
    assert not trained & {tag.tobytes() for tag in tag_units(validation | test)}
    require_an_honest_statement(config)


@pytest.mark.parametrize("answer", [None, "n", ""])
def test_nothing_is_charged_until_the_price_is_accepted(config, sweep, capsys, monkeypatch, answer):
    monkeypatch.setattr("sys.stdin.isatty", lambda: answer is not None)
    monkeypatch.setattr("builtins.input", lambda _: answer)
    assert sweep(*RATES, "--on-private") == 3
    assert "The price: ε = 1.4" in capsys.readouterr().out
    assert not charged(config)


def test_the_whole_sweep_must_fit_under_the_cap_before_any_charge(config, sweep, capsys, monkeypatch):
    assert sweep(*RATES, *PAY, "--privacy.lifetime_epsilon", "1.45") == 3
    assert "past privacy.lifetime_epsilon" in capsys.readouterr().err
    assert not charged(config)
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda _: "Y")
    assert sweep(*RATES, "--on-private", "--privacy.lifetime_epsilon", "1.63") == 0
    assert 1.45 < ledger(config).total("tiny").epsilon <= 1.63


def test_an_interrupted_sweep_resumes_at_no_further_cost(config, sweep, monkeypatch):
    """Both sets of weights stay at the prior, and their charges must not be confused."""
    arguments = ("--grid", "proxies.steps=1,2", "finetune.clip_norm=1,2", *PAY)
    monkeypatch.setattr("mixmin.learn_weights.descend", lambda *_, prior, **__: prior)
    calls, train = Counter(), train_privately

    def failing(original, at):
        def call(*positional, **named):
            calls[original] += 1
            if calls[original] == at:
                raise KeyboardInterrupt
            return original(*positional, **named)

        return call

    monkeypatch.setattr("mixmin.runs.training.train_privately", failing(train, at=4))
    monkeypatch.setattr("mixmin.sweep.private.choose_best", failing(choose_best, at=1))
    for status in (130, 130):
        assert sweep(*arguments) == status
        assert not (config.parent / "run" / "release").exists()
    assert sweep(*arguments) == 0
    assert charged(config) == {"learn_weights": 2, "finetune": 4, "select": 1}
    assert calls[train] == 5
    require_an_honest_statement(config)


def test_a_changed_grid_or_data_set_needs_rerun_and_pays_for_what_is_new(config, sweep, capsys):
    wider = ("--grid", "finetune.learning_rate=300,0.01,0.02", *PAY)
    assert sweep(*RATES, *PAY) == 0
    assert sweep(*wider) == 3
    assert "the candidates' settings" in capsys.readouterr().err
    for _ in range(2):
        assert sweep(*wider, "--rerun") == 0
        assert charged(config) == {"learn_weights": 1, "finetune": 3, "select": 2}
    assert released(config, "model/privacy.json")["num_candidates"] == 3
    assert sweep(*RATES, *PAY, "--rerun") == 3
    assert "drops others" in capsys.readouterr().err

    shutil.rmtree(next((config.parent / "run" / "private" / "sweep").glob("model-*")))
    assert sweep(*wider) == 3
    tiny.write_private(config.parent / "private.parquet", num_units=60, seed=2)
    assert sweep(*wider) == 3
    assert "the private data" in capsys.readouterr().err
    assert charged(config).total() == 6


def test_a_run_that_starts_from_the_winner_inherits_the_whole_price(config, sweep):
    assert sweep("--grid", "pretrain.steps=1,2", "--mixture.method", "uniform", *PAY) == 0
    for part in ("model", "backbone"):
        model = {"name": str(config.parent / "run" / "release" / part)}
        start = tiny.configure(config, model=model, output=config.parent / "next")
        with open_run(start) as run:
            (earlier,) = run.account.inherited(run.initial.lineage)
        assert earlier.same_data
        assert earlier.epsilon == released(config, "privacy.json")["epsilon"] > 1.4


def test_a_start_that_only_some_candidates_take_is_in_the_winner_s_guarantee(config, sweep):
    uniform = {"mixture__method": "uniform", "output": config.parent / "first"}
    start = mixmin.run(tiny.configure(config, **uniform)) / "model"
    stand_in = ["--mixture.method", "uniform", "--model", f"{{name: {start}}}"]
    assert sweep("--grid", "model.pretrained=true,false", *stand_in, *PAY) == 0
    assert released(config, "privacy.json")["epsilon"] > 2.4


def test_an_ordinary_release_is_left_alone(config, sweep):
    assert main(["pretrain", "--config", str(config), "--mixture.method", "uniform"]) == 0
    assert sweep(*RATES, *PAY) == 2
    assert not charged(config)


def test_a_sweep_without_privacy_is_not_a_release(config, sweep):
    assert sweep(*RATES, "--on-private", "--privacy.epsilon", "inf") == 0
    assert not (config.parent / "run" / "release").exists()
    assert not json.loads((config.parent / "run" / "not-private" / "privacy.json").read_text())["private"]
    assert ledger(config).total("tiny") is None


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--grid", "split.validation=0.1,0.2"], "cannot change split.validation"),
        (["--grid", "split.test=0.1,0.2"], "cannot change split.test"),
        (["--grid", "split={validation: 0.1},{validation: 0.2}"], "cannot change split.validation"),
        (["--grid", "private.unit=patient,labels"], "cannot change private"),
        (["--grid", "privacy.epsilon=1,inf"], "cannot change privacy.epsilon"),
        (["--grid", "privacy.insecure_seed=null,1"], "cannot change privacy.insecure_seed"),
        ([*RATES, "--split.validation", "0"], "split.validation: a sweep"),
        (["--grid", "model.name=resnet9,no_such_model"], "no_such_model"),
        (["--grid", "finetune.class_weights=none,{gamma: 2}"], "gamma"),
    ],
)
def test_a_grid_that_cannot_be_run_or_stated_is_refused_for_nothing(config, sweep, capsys, arguments, cause):
    assert sweep(*arguments, *PAY) == 2
    assert cause in capsys.readouterr().err
    assert not charged(config)

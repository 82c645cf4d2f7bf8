"""What is refused before a charge, by whichever way the run was started."""

import json
import math
import re
from html import unescape
from pathlib import Path

import pandas as pd
import pytest

import mixmin
from mixmin import InputError, PrivacyRefusal
from mixmin.cli import main
from mixmin.evaluate import evaluate
from mixmin.finetune import finetune
from mixmin.learn_weights import learn_weights
from mixmin.pretrain import pretrain
from mixmin.privacy.ledger import Ledger
from mixmin.privacy.statement import NOT_COVERED
from mixmin.tasks.supervised.public import PublicSets
from tests.tables import wards
from tests.tiny import configure

UNIFORM = {"mixture__method": "uniform"}


@pytest.fixture
def stays(tmp_path):
    privacy, finetuning = {"epsilon": 1, "delta": 1e-5}, {"steps": 2, "sample_rate": 1}
    return wards.write_run(tmp_path, 400, privacy=privacy, finetune=finetuning)


def is_untouched(config):
    ledger = Ledger(config.parent / "ledger.sqlite")
    return not any(map(ledger.charges, ledger.data_sets())) and not (config.parent / "run/release").exists()


def copy_rows(config, count):
    public = config.parent / "public.parquet"
    copied = wards.stays(400, 0)[:count].assign(site="alike")
    pd.concat([pd.read_parquet(public), copied]).to_parquet(public)


@pytest.mark.parametrize("method", ["learned", "uniform"])
def test_a_few_private_rows_in_a_public_set_are_refused(stays, method, capsys):
    copy_rows(stays, 2)
    for command in ("check", "run", "learn_weights" if method == "learned" else "pretrain"):
        assert main([command, "--config", str(stays), "--mixture.method", method]) == 3
        assert "also appear in public.other (2, " in capsys.readouterr().err
    assert is_untouched(stays)


def test_a_fixed_test_set_is_private_too(stays):
    wards.stays(600, 1).to_csv(test := stays.parent / "test.csv")
    with pytest.raises(PrivacyRefusal, match="also appear"):
        mixmin.run(configure(stays, private__test={"path": test}))


def test_the_search_for_copies_is_made_again_only_for_other_data(stays, monkeypatch):
    searches, overlaps = [], PublicSets.overlaps
    monkeypatch.setattr(PublicSets, "overlaps", lambda *given: searches.append(1) or overlaps(*given))
    mixmin.run(stays)
    assert len(searches) == 1
    copy_rows(stays, 400)
    with pytest.raises(PrivacyRefusal, match="also appear"):
        mixmin.run(stays, rerun=True)


def test_pretraining_alone_needs_neither_the_private_data_nor_a_ledger(stays):
    (stays.parent / "private.csv").unlink()
    with pytest.raises(InputError, match=r"private\.csv"):
        mixmin.run(configure(stays, **UNIFORM))
    assert is_untouched(stays)
    assert pretrain(configure(stays, **UNIFORM)).exists()
    assert not (stays.parent / "ledger.sqlite").exists()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"privacy.delta": 1 / 300}, "not below 1 / the number of units"),
        ({"private.num_units": 1000}, "too high"),
        ({"private.num_units": 90}, "too low"),
        ({"private.unit": "course"}, "handful"),
    ],
)
def test_what_the_number_of_units_rules_out_publishes_nothing(stays, changes, complaint, capsys):
    for command in ("check", "run"):
        flags = [word for key, value in changes.items() for word in (f"--{key}", str(value))]
        assert main([command, "--config", str(stays), "--mixture.method", "uniform", *flags]) in (2, 3)
        assert complaint in capsys.readouterr().err
    with pytest.raises((InputError, PrivacyRefusal), match=complaint):
        learn_weights(mixmin.load_config(stays, changes))
    assert is_untouched(stays)


def test_a_handful_of_units_can_be_meant_and_a_baseline_takes_any_delta(stays):
    mixmin.run(configure(stays, privacy__epsilon=math.inf, privacy__delta=0.5, **UNIFORM))
    mixmin.run(configure(stays, private__unit="course", private__num_units=3, **UNIFORM))


def test_one_data_set_has_one_name(stays):
    mixmin.run(configure(stays, **UNIFORM))
    folder = stays.parent
    wards.stays(400, 0)[::-1].to_csv(folder / "sorted.csv")
    wards.stays(400, 9).to_csv(folder / "others.csv")

    def run(name, file):
        changes = {"private__name": name, "private__path": folder / file, "privacy__lifetime_epsilon": 5}
        return mixmin.run(configure(stays, output=folder / "next", **changes, **UNIFORM))

    for _ in range(2):
        with pytest.raises(PrivacyRefusal, match="another spelling of 'stays'"):
            run("S-tays", "others.csv")
        with pytest.raises(PrivacyRefusal, match="these records under the name 'stays'"):
            run("visits", "sorted.csv")
    assert run("visits", "others.csv").exists()


def test_a_finished_run_is_reused_whatever_a_new_charge_would_meet(stays, monkeypatch):
    config = configure(stays, privacy__delta=0.01, **UNIFORM)
    with monkeypatch.context() as patch:
        patch.setattr("mixmin.runs.checks.require_sizes", lambda *_, **__: None)
        mixmin.run(config)
    mixmin.run(config)
    assert (
        main(["check", "--config", str(stays), "--privacy.delta", "0.01", "--mixture.method", "uniform"]) == 0
    )
    with pytest.raises(PrivacyRefusal, match="number of units"):
        finetune(config, rerun=True)


def test_a_unit_that_was_trained_on_cannot_move_into_the_test_set(stays):
    rows, private = wards.stays(400, 0).drop_duplicates("patient"), stays.parent / "private.csv"
    config = configure(stays, private__test={"where": {"part": "test"}}, **UNIFORM)
    rows.assign(part=["test"] * 100 + ["train"] * 200).to_csv(private)
    mixmin.run(config)
    rows.assign(part=["test"] * 100 + ["train"] * 200)[:-5].to_csv(private)
    evaluate(config)
    rows.assign(part=["test"] * 150 + ["train"] * 150).to_csv(private)
    with pytest.raises(PrivacyRefusal, match="trained on"):
        evaluate(config)


def test_a_release_lists_all_that_the_manual_says_is_not_covered(stays):
    manual = (Path(__file__).parents[2] / "docs/privacy.md").read_text(encoding="utf-8")
    _, *items = re.split(r"\n\d+\. ", manual.partition("## What it does not cover")[2])
    assert [" ".join(item.split("**")[1].split()) for item in items] == list(NOT_COVERED)
    release = mixmin.run(configure(stays, **UNIFORM))
    assert json.loads((release / "privacy.json").read_text())["not_covered"] == list(NOT_COVERED)
    for name in ("README.md", "privacy.html"):
        assert all(limit in unescape((release / name).read_text()) for limit in NOT_COVERED)


def test_a_bad_private_row_does_not_switch_off_the_search_for_copies(stays):
    file = stays.with_name("private.csv")
    rows = pd.read_csv(file)
    rows.assign(patient=rows["patient"].mask(rows.index == 5)).to_csv(file, index=False)
    with pytest.raises(InputError, match="patient"):
        pretrain(configure(stays, mixture__method="uniform"))
    assert is_untouched(stays)


def test_another_outcome_of_the_same_people_is_no_other_data_set(stays):
    mixmin.run(configure(stays, mixture__method="uniform"))
    other = {
        "private__labels": "course",
        "private__classes": ["grave", "middling", "mild"],
        "task": "multiclass",
    }
    with pytest.raises(PrivacyRefusal, match="has charged these records"):
        mixmin.run(configure(stays, private__name="course", output=stays.with_name("other"), **other))


def test_a_cap_holds_for_other_spellings_before_its_first_charge(stays):
    with pytest.raises(PrivacyRefusal):
        mixmin.run(configure(stays, privacy__lifetime_epsilon=0.1))
    with pytest.raises(PrivacyRefusal, match="another spelling"):
        mixmin.run(configure(stays, private__name="Stays"))


def test_own_scores_meet_the_same_checks(stays):
    def learn(ids, **changes):
        pd.DataFrame({"patient": ids, "first": -1.0, "second": -2.0}).to_csv(scores, index=False)
        return learn_weights(
            configure(stays, private__path=stays.with_name("elsewhere.csv"), **changes), scores=scores
        )

    scores, ids = stays.with_name("scores.csv"), [f"{number:03}" for number in range(200)]
    (withdrawn := stays.with_name("withdrawn.txt")).write_text("7\n")
    with pytest.raises(InputError, match="'007' is, and would stay in"):
        learn(ids, private__exclude=withdrawn)
    with pytest.raises(InputError, match="look alike"):
        learn([*ids, "7"])
    learn(ids)
    with pytest.raises(PrivacyRefusal, match="has charged these records"):
        learn(ids, private__name="others", output=stays.with_name("other"))

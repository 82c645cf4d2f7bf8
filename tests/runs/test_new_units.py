"""Updates read new units alone, and the ledger knows who those are."""

import shutil
import sqlite3
from contextlib import closing

import pandas as pd
import pytest

import mixmin
from mixmin import InputError, PrivacyRefusal
from mixmin.cli import main
from mixmin.commands.preflight import preflight
from mixmin.config.names import import_factory
from mixmin.evaluate import evaluate
from mixmin.finetune import finetune
from mixmin.learn_weights import learn_weights
from mixmin.models.shipped_code import model_code
from mixmin.pretrain import pretrain
from mixmin.privacy.ledger import Ledger
from mixmin.runs import training
from mixmin.runs.stage import Stage
from mixmin.runs.update import as_update
from mixmin.storage import write_json
from mixmin.training import checkpoint, loop
from mixmin.updating import begin_update
from tests import tiny
from tests.runs.test_crashes import fail_at_call
from tests.tables.test_releases import settings, stated
from tests.tables.wards import stays
from tests.text import tiny as text

pytestmark = pytest.mark.slow

MONTHS = [stays(600, month) for month in range(4)]


def month(folder, number, rows=None, **more):
    rows = pd.concat(MONTHS[: number + 1]) if rows is None else rows
    own = {"private": {"name": "stays", "num_units": None}, "split": {"test": 0.2}, "finetune": {"steps": 8}}
    return settings(folder, str(number), rows, epsilon=1, evaluation={"resamples": 100}, **own | more)


def total(folder):
    return Ledger(folder / "ledger.sqlite").total("stays").epsilon


@pytest.fixture
def trained(monkeypatch):
    """The units of each finetuning."""
    found, train = [], training.train_jobs
    monkeypatch.setattr(
        training,
        "train_jobs",
        lambda run, job, records, *rest: (found.append(set(records.ids)), train(run, job, records, *rest)),
    )
    return found


def test_each_person_is_trained_on_once_and_the_total_stays(tmp_path, trained, caplog):
    caplog.set_level("INFO", "mixmin")
    releases = [mixmin.run(month(tmp_path, 0))]
    for number in (1, 2, 3):
        releases.append(mixmin.update(month(tmp_path, number), releases[-1].parent))
    assert all(
        own < set(rows["patient"]) and len(own) > 300 for own, rows in zip(trained, MONTHS, strict=True)
    )
    assert "1,800 records of 1,350 units" in caplog.text
    first, last = stated(releases[0]), stated(releases[-1])
    assert (last["epsilon"], last["delta"], last["attack"]) == (
        1,
        1e-5,
        pytest.approx(first["attack"], abs=1e-3),
    )
    assert last["all_runs"] == pytest.approx(first["all_runs"])
    sizes = [len(stated(one / "model", "mixmin.json")["members"]) for one in releases[2:]]
    assert sizes[0] == sizes[1]
    assert evaluate(month(tmp_path, 3))["last_release"]["change"]["value"] == pytest.approx(0, abs=0.1)
    assert mixmin.run(month(tmp_path, 3)) == releases[-1]
    assert len(trained) == 4
    assert stated(mixmin.merge(releases[-2:], tmp_path / "m"))["at_all_sites"]["epsilon"] == 1
    mixmin.run(month(tmp_path, 3, output=tmp_path / "everybody"))
    assert total(tmp_path) == pytest.approx(1.465, abs=0.005)


def test_the_release_does_not_show_whether_anybody_came_back(tmp_path):
    found = []
    for name, rows in (("back", None), ("gone", MONTHS[1])):
        first = mixmin.run(month(tmp_path / name, 0))
        found.append(stated(mixmin.update(month(tmp_path / name, 1, rows), first)))
    assert found[0] == found[1]


def test_an_update_that_is_run_again_pays_again(tmp_path):
    first = mixmin.run(month(tmp_path, 0))
    for rerun in (False, True):
        mixmin.update(month(tmp_path, 1), first, rerun=rerun)
    assert total(tmp_path) == pytest.approx(1.465, abs=0.005)


@pytest.mark.parametrize("is_shown_again", [False, True])
def test_a_run_whose_units_are_unknown_counts_against_everybody(tmp_path, is_shown_again):
    first = mixmin.run(month(tmp_path, 0))
    with closing(sqlite3.connect(tmp_path / "ledger.sqlite")) as database:
        database.executescript("DELETE FROM units; UPDATE charges SET known_since = NULL")
    if is_shown_again:
        mixmin.run(month(tmp_path, 0))
    found = stated(mixmin.update(month(tmp_path, 1), first))
    assert (found["epsilon"], round(total(tmp_path), 1)) == ((1, 1) if is_shown_again else (2, 1.5))
    mixmin.run(month(tmp_path, 0))  # Too late for that update.
    assert round(total(tmp_path), 1) == (1 if is_shown_again else 1.5)


def test_of_two_updates_that_race_for_the_same_people_one_is_refused(tmp_path, monkeypatch, trained):
    first, open_charge = mixmin.run(month(tmp_path, 0)), Stage._open_charge

    def overtaken(stage):
        monkeypatch.setattr(Stage, "_open_charge", open_charge)
        mixmin.update(month(tmp_path, 1, output=tmp_path / "rival"), first)
        return open_charge(stage)

    monkeypatch.setattr(Stage, "_open_charge", overtaken)
    with pytest.raises(PrivacyRefusal, match="has just been charged"):
        mixmin.update(month(tmp_path, 2), first)
    mixmin.update(month(tmp_path, 2), first)
    assert sum(map(len, trained)) == len(set().union(*trained))
    assert total(tmp_path) <= 1


@pytest.mark.parametrize("dies_in", ["charge", "finish"])
@pytest.mark.parametrize(("number", "is_written"), [(0, False), (0, True), (1, False), (1, True)])
def test_an_update_that_dies_around_a_write_goes_on_for_nothing(
    tmp_path, monkeypatch, dies_in, number, is_written
):
    first, write, calls = mixmin.run(month(tmp_path, 0)), getattr(Ledger, dies_in), []

    def dying(*given, **named):
        calls.append(1)
        if len(calls) != number + 1:
            return write(*given, **named)
        if is_written:
            write(*given, **named)
        raise KeyboardInterrupt

    monkeypatch.setattr(Ledger, dies_in, dying)
    with pytest.raises(KeyboardInterrupt):
        mixmin.update(month(tmp_path, 1), first)
    assert stated(mixmin.update(month(tmp_path, 1), first))["all_runs"]["epsilon"] <= 1


def test_what_cannot_be_an_update_is_refused_before_the_charge(tmp_path):
    first = mixmin.run(month(tmp_path, 0))
    for config, said in (
        (month(tmp_path, 1, private={"name": "stays", "num_units": 40}), "too few to improve"),
        (month(tmp_path, 2, MONTHS[0]), "nobody to update with"),
        (month(tmp_path, 3, private={"name": "stays", "unit": None}), "by their ids"),
        (month(tmp_path, 0), "a folder of its own"),
    ):
        with pytest.raises(InputError, match=said):
            mixmin.update(config, first)
    assert len(Ledger(tmp_path / "ledger.sqlite").charges("stays")) == 1


def test_an_update_needs_the_ledger_that_knows_the_last_release(tmp_path, trained):
    first = mixmin.run(month(tmp_path / "a", 0))
    with pytest.raises(PrivacyRefusal, match="cannot tell who is new"):
        mixmin.update(month(tmp_path / "b", 1), first)
    assert len(trained) == 1


def test_updates_in_two_copies_of_a_ledger_may_share_units(tmp_path):
    first = mixmin.run(month(tmp_path / "a", 0))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    both = [mixmin.update(month(tmp_path / name, 1), first) for name in "ab"]
    assert stated(mixmin.merge(both, tmp_path / "m"))["at_all_sites"]["epsilon"] == 2


def test_an_update_keeps_the_fixed_test_set(tmp_path):
    own = {"private": {"name": "stays", "num_units": None, "test": {"path": MONTHS[3]}}, "split": {}}
    first = mixmin.run(month(tmp_path, 0, **own))
    release = mixmin.update(month(tmp_path, 1, **own), first)
    assert stated(release)["all_runs"]["epsilon"] <= 1
    # That set may hold somebody whom the last release was trained on.
    evaluate(month(tmp_path, 1, **own) | {"evaluation": {"resamples": 100, "release": True}})
    assert stated(release)["epsilon"] == 2


def test_another_data_set_may_share_the_ledger_and_a_merge_predicts(tmp_path):
    sites = [
        mixmin.run(month(tmp_path, at, MONTHS[at], private={"name": name, "num_units": None}))
        for at, name in enumerate(("north", "south"))
    ]
    MONTHS[2].to_csv(new := tmp_path / "new.csv", index=False)
    out = tmp_path / "out.csv"
    assert (
        main(["predict", "--model", str(mixmin.merge(sites, tmp_path / "m")), str(new), "--out", str(out)])
        == 0
    )
    assert pd.read_csv(out)["patient"].tolist() == MONTHS[2]["patient"].tolist()


def test_an_estimator_is_updated(tmp_path, trained):
    model = mixmin.PrivateClassifier(
        epsilon=1, delta=1e-5, name="stays", classes=[0, 1], unit="patient", ledger=tmp_path / "ledger.sqlite"
    )
    for step, rows in ((model.fit, MONTHS[0]), (model.update, pd.concat(MONTHS[:2]))):
        step(rows[["patient", "age", "pulse"]], rows["septic"])
    assert trained == [set(rows["patient"]) for rows in MONTHS[:2]]
    assert total(tmp_path) <= model.statement_["epsilon"] == 1


def test_budget_says_what_further_runs_may_spend(tmp_path, capsys):
    capped = {"epsilon": 1, "delta": 1e-5, "ledger": tmp_path / "ledger.sqlite", "lifetime_epsilon": 2}
    mixmin.run(month(tmp_path, 0, privacy=capped))
    assert main(["budget", "--ledger", str(capped["ledger"]), "--runs", "2"]) == 0
    each = float(capsys.readouterr().out.split("may have ε = ")[1].split(".\n")[0])
    for number in (1, 2):
        mixmin.run(month(tmp_path, number, privacy=capped | {"epsilon": each}))
    assert 1.98 < total(tmp_path) <= 2


@pytest.mark.slow
def test_images_are_updated(tmp_path):
    path = tiny.write_run(tmp_path, mixture={"method": "uniform"})
    mixmin.run(path)
    tiny.write_private(tmp_path / "private.parquet", prefix="new-", seed=5)
    places = ["--from", str(tmp_path / "run"), "--output", str(tmp_path / "next")]
    assert main(["update", "--config", str(path), *places]) == 0
    found = stated(tmp_path / "next/release")
    assert (found["epsilon"], found["all_runs"]["epsilon"]) == (1, pytest.approx(1, abs=0.01))


@pytest.mark.slow
def test_a_language_model_is_updated(tmp_path):
    path = text.write_run(tmp_path, mixture={"method": "uniform"})
    first = mixmin.run(tiny.configure(path))
    mail = tmp_path / "mail.jsonl"
    rows = pd.read_json(mail, lines=True)
    rows.assign(user="new " + rows["user"].astype(str)).to_json(mail, orient="records", lines=True)
    found = stated(mixmin.update(tiny.configure(path, output=tmp_path / "next"), first))
    assert found["epsilon"] == stated(first)["epsilon"]


def test_an_update_runs_only_code_that_its_config_names(tmp_path):
    (file := tmp_path / "own.py").write_text(
        "# Comments are not shipped.\ndef net(num_classes):\n    return 1\n"
    )
    (last := tmp_path / "last").mkdir()
    write_json(
        last / "mixmin.json", {"format": 1, "family": "source", "built_in": False, "factory": "x.py:net"}
    )
    (last / "model.py").write_text(model_code(import_factory(f"{file}:net", "model.name"), "net"))
    path = tiny.write_run(tmp_path)
    assert (
        as_update(mixmin.load_config(path, {"model.name": f"{file}:net"}), last).model.name
        == f"{last}/model.py:net"
    )
    with pytest.raises(InputError, match="built by its own code"):
        as_update(mixmin.load_config(path, {"model.name": "resnet9"}), last)


def test_a_release_that_spent_nothing_itself_still_needs_its_ledger(tmp_path):
    first = mixmin.run(month(tmp_path, 0))
    free = mixmin.load_config(month(tmp_path, 0), {"output": tmp_path / "free", "privacy.epsilon": 0})
    free = mixmin.run(
        mixmin.load_config(free.model_dump(exclude_unset=True), {"public.old.model": str(first)})
    )
    lost = mixmin.load_config(month(tmp_path, 1), {"privacy.ledger": tmp_path / "other.sqlite"})
    for attempt in (lambda: mixmin.update(lost, free), lambda: preflight(lost)):
        with pytest.raises(PrivacyRefusal, match="cannot tell who is new"):
            attempt()


def test_the_table_of_an_update_is_known_under_another_name(tmp_path):
    mixmin.update(month(tmp_path, 1), mixmin.run(month(tmp_path, 0)))
    renamed = {"output": tmp_path / "renamed", "private.name": "cohort"}
    with pytest.raises(PrivacyRefusal, match="under the name 'stays'"):
        mixmin.run(mixmin.load_config(month(tmp_path, 1), renamed))


def test_weights_from_another_folder_count_against_those_whom_they_may_have_read(tmp_path, capsys):
    def config(output, number=0):
        own = {"output": tmp_path / output, "privacy.composition": "sequential", "split.weights": 0.2}
        public = {name: {"path": stays(400, seed)} for name, seed in (("a", 8), ("b", 9))}
        return mixmin.load_config(month(tmp_path, number, public=public), own)

    scores = {"patient": pd.concat(MONTHS[:2])["patient"], "septic|a": -1.0, "septic|b": -0.5}
    pd.DataFrame(scores).to_csv(tmp_path / "scores.csv", index=False)
    learn_weights(config("weights"), scores=tmp_path / "scores.csv")
    shutil.copytree(tmp_path / "weights/release", tmp_path / "copy/release")
    pretrain(config("copy"))
    finetune(config("copy"))
    begin_update(config("next", 1), tmp_path / "copy")
    preflight(config("next", 1))
    assert "will be (ε = 2," in capsys.readouterr().out
    assert stated(mixmin.run(config("next", 1)))["epsilon"] == 2


def test_metrics_of_the_last_release_leave_an_update_as_it_was(tmp_path):
    release = mixmin.update(month(tmp_path, 1), mixmin.run(month(tmp_path, 0)))
    evaluate(mixmin.load_config(month(tmp_path, 0), {"evaluation.release": True}))
    assert mixmin.run(month(tmp_path, 1)) == release
    assert stated(release)["epsilon"] == 1


def test_an_update_takes_no_weights_that_read_other_units(tmp_path):
    first = mixmin.run(month(tmp_path, 0))
    learn_weights(month(tmp_path, 0, output=tmp_path / "weights", public={"previous": {"model": str(first)}}))
    begin_update(config := mixmin.load_config(month(tmp_path, 1)), first)
    shutil.copytree(tmp_path / "weights/release", tmp_path / "1/release", dirs_exist_ok=True)
    pretrain(config)
    with pytest.raises(PrivacyRefusal, match=r"from other units.*learn_weights again"):
        finetune(config, rerun=True)
    learn_weights(config, rerun=True)
    assert stated(mixmin.run(config))["epsilon"] == 1


@pytest.mark.parametrize("method", ["learned", "uniform"])
def test_an_update_takes_no_scores(tmp_path, method):
    config = mixmin.load_config(month(tmp_path, 1, mixture={"method": method}))
    begin_update(config, mixmin.run(month(tmp_path, 0)))
    (scores := tmp_path / "scores.csv").write_text("patient,a,b\n1,-1,-2\n")
    with pytest.raises(InputError, match="cannot be used in an update"):
        learn_weights(config, scores=scores)


def test_an_update_keeps_its_checkpoint_when_rows_that_it_leaves_out_change(tmp_path, monkeypatch):
    path = text.write_run(tmp_path, mixture={"method": "uniform"})
    first, config = mixmin.run(path), tiny.configure(path, output=tmp_path / "next")
    old, new = text.mail(), text.mail(seed=2, prefix="new-")
    text.write_lines(tmp_path / "mail.jsonl", old + new)
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", True)
    with monkeypatch.context() as patch:
        fail_at_call(patch, loop._Trainer, "step", 3)
        with pytest.raises(KeyboardInterrupt):
            mixmin.update(config, first)
    text.write_lines(tmp_path / "mail.jsonl", old[1:] + new)
    taken, step = [], loop._Trainer.step
    monkeypatch.setattr(
        loop._Trainer, "step", lambda own, at, *rest: (taken.append(at), step(own, at, *rest))
    )
    mixmin.update(config, first)
    assert taken == [2]

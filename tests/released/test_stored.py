"""What a release stored opens whole, and nothing that was paid for is paid for again.

These go through the commands and the ledger's file alone, so that no refactoring has to touch them.
"""

import hashlib
import json
import math
import pickle
import re
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from mixmin import DPSGD
from mixmin.cli import main
from mixmin.privacy.ledger import Ledger
from mixmin.privacy.plan import run_epsilon
from tests.second_accountant import epsilon_of_statement

HERE = Path(__file__).parent
WITH_KEYS_LEFT_OUT = ["table", "auto", "accuracy", "blanks", "pictures", "notes", "language"]
since_the_second = pytest.mark.parametrize("recorded", ["0.2.0"], indirect=True)


def mechanisms(run):
    """Older statements have no `failure`, since their mechanisms could not fail."""
    return [{"failure": 0.0} | one for one in stated(run)["mechanisms"]]


def unpack(version, folder):
    with tarfile.open(HERE / f"{version}.tar.gz") as archive:
        archive.extractall(folder, filter="tar")
    return json.loads((HERE / f"{version}.json").read_text())


@pytest.fixture
def recorded(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack(request.param, tmp_path)


def pytest_generate_tests(metafunc):
    """Each test meets every release, unless it names some."""
    if not any(mark.args[0] == "recorded" for mark in metafunc.definition.iter_markers("parametrize")):
        metafunc.parametrize("recorded", sorted(file.stem for file in HERE.glob("*.json")), indirect=True)


pytestmark = pytest.mark.usefixtures("recorded")


def mixmin(command, run, *more):
    return main([command, "--config", f"{run}.yaml", *more])


def charges():
    with closing(sqlite3.connect("ledger.sqlite")) as ledger:
        return ledger.execute("SELECT id, stage, key, output FROM charges ORDER BY id").fetchall()


def results(run):
    """All of a release but its statement and its card, whose words may improve."""
    release = Path(run, "release")
    files = (file for file in release.rglob("*") if file.is_file())
    return {
        file: hashlib.sha256(file.read_bytes()).hexdigest()
        for file in files
        if file not in (release / "privacy.json", release / "privacy.html", release / "README.md")
    }


def stated(run):
    return json.loads(Path(run, "release/privacy.json").read_text())


def guarantee(run):
    """Earlier versions had no mechanism that can fail, and so did not state that chance."""
    mechanisms = [{"failure": 0} | one for one in stated(run)["mechanisms"]]
    return [stated(run)[key] for key in ("private", "epsilon", "delta", "unit")], mechanisms


@pytest.mark.parametrize("run", ["image", "text", "warm"])
def test_a_finished_run_is_reused_at_no_cost(run):
    before = charges(), results(run), guarantee(run)
    for command in ("check", "run", "learn_weights", "pretrain", "finetune", "evaluate", "report"):
        assert mixmin(command, run) == 0, command
    assert (charges(), results(run), guarantee(run)) == before


@since_the_second
@pytest.mark.parametrize("run", WITH_KEYS_LEFT_OUT)
def test_a_finished_run_is_reused_although_the_defaults_have_moved(run):
    before = charges(), results(run), mechanisms(run)
    for command in ("run", "check", "pretrain", "finetune"):
        assert mixmin(command, run) == 0, command
    assert (charges(), results(run), mechanisms(run)) == before
    assert epsilon_of_statement(stated(run)) <= stated(run)["epsilon"]


@since_the_second
@pytest.mark.parametrize("run", [f"{name}-begun" for name in WITH_KEYS_LEFT_OUT if name != "blanks"])
def test_a_stopped_run_goes_on_with_the_defaults_that_it_began_with(run):
    before, learned = charges(), mechanisms(run)
    assert mixmin("run", run) == 0
    assert charges()[:-1] == before
    assert mechanisms(run)[: len(learned)] == learned
    finished = stated(run.removesuffix("-begun"))
    assert [(one["name"], one["partition"], one["steps"]) for one in stated(run)["mechanisms"]] == [
        (one["name"], one["partition"], one["steps"]) for one in finished["mechanisms"]
    ]
    assert epsilon_of_statement(stated(run)) <= stated(run)["all_runs"]["epsilon"] + 1e-3 <= 1.001


@since_the_second
def test_a_stopped_run_on_doubtful_data_goes_on_once_the_doubt_is_answered(capsys):
    before = charges()
    assert mixmin("run", "blanks-begun") == 2
    assert "blank" in capsys.readouterr().err
    assert mixmin("run", "blanks-begun", "--private.blank", "negative") == 0
    assert charges()[:-1] == before


@since_the_second
def test_a_mailbox_keeps_the_folders_that_it_was_read_with():
    before = charges(), results("mailboxes")
    assert mixmin("run", "mailboxes") == 0
    assert (charges(), results("mailboxes")) == before


@since_the_second
@pytest.mark.parametrize("run", ["pictures-begun", "notes-begun", "language-begun"])
def test_a_machine_with_the_release_alone_pretrains_for_a_stopped_run(run):
    shutil.copytree(f"{run}/release", "elsewhere/release")
    assert mixmin("pretrain", run, "--output", "elsewhere", "--privacy.ledger", "none.sqlite") == 0
    shutil.copytree("elsewhere/release", f"{run}/release", dirs_exist_ok=True)
    before = charges()
    assert mixmin("finetune", run) == 0
    assert charges()[:-1] == before


def loop(name, start):
    model = torch.nn.Linear(4, 1)
    model.load_state_dict(load_file(f"{start}.safetensors"))
    data = {"x": torch.randn(60, 4), "y": torch.randn(60)}
    budget = {"epsilon": 1, "delta": 1e-5, "ledger": "ledger.sqlite", "steps": 4, "sample_rate": 0.5}
    return DPSGD(
        model, lambda model, batch: (model(batch["x"])[:, 0] - batch["y"]) ** 2, data, name=name, **budget
    )


@since_the_second
def test_a_stopped_loop_takes_the_steps_that_are_left():
    before = charges()
    assert len(list(loop("loop-begun", "loop-begun"))) == 2
    assert charges() == before


@since_the_second
def test_the_weights_of_a_loop_keep_their_lineage():
    (inherited,) = loop("another", "loop").statement()["starts_from"]
    assert inherited["epsilon"] == 1


@since_the_second
def test_a_saved_estimator_predicts_what_it_did(capsys):
    stays, expected = pd.read_csv("private.csv"), np.load("estimator-probabilities.npy")
    estimator = pickle.loads(Path("estimator.pickle").read_bytes())
    np.testing.assert_allclose(estimator.predict_proba(stays[["pulse"]]), expected, rtol=1e-5)
    assert main(["predict", "--model", "estimator/model", "private.csv", "--out", "found.csv"]) == 0
    np.testing.assert_allclose(pd.read_csv("found.csv")["class 1"], expected[:, 1], rtol=1e-4)


def test_released_metrics_are_reused_at_no_cost():
    before = charges(), results("image"), guarantee("image")
    assert mixmin("evaluate", "image", "--release") == 0
    assert (charges(), results("image"), guarantee("image")) == before


def test_an_evaluated_folder_is_reported_without_its_config():
    assert main(["report", "image"]) == 0
    assert "AUROC" in Path("image/private/report.html").read_text()


@pytest.mark.parametrize("run", ["image", "text"])
def test_a_lost_release_comes_back_from_the_copies_that_were_paid_for(run):
    before = charges(), Path(run, "release/model/model.safetensors").read_bytes()
    Path(run, "release/model").rename("taken")
    Path(run, "release/weights.json").unlink()
    assert mixmin("run", run) == 0
    assert (charges(), Path(run, "release/model/model.safetensors").read_bytes()) == before


@pytest.mark.parametrize("run", ["parallel", "sequential"])
def test_a_stopped_run_goes_on_under_its_old_charge(run):
    """Its cap is the run's own ε, so the ledger must still see both stages as one plan."""
    before, learned = charges(), mechanisms(run)
    weights = json.loads(Path(run, "release/weights.json").read_text())["weights"]
    assert mixmin("run", run) == 0
    assert charges()[:-1] == before
    assert charges()[-1][1] == "finetune"
    assert json.loads(Path(run, "release/weights.json").read_text())["weights"] == weights
    assert mechanisms(run)[: len(learned)] == learned
    assert 0.97 < epsilon_of_statement(stated(run)) <= stated(run)["epsilon"] == 1
    assert stated(run)["all_runs"]["epsilon"] <= 1


def test_a_finished_sweep_is_reused_at_no_cost(recorded):
    before = charges(), results("sweep"), guarantee("sweep")
    assert mixmin("sweep", "sweep", *recorded["sweep"]) == 0
    assert mixmin("evaluate", "sweep") == 0
    assert (charges(), results("sweep"), guarantee("sweep")) == before


def test_budget_gives_the_same_totals(recorded, capsys):
    assert main(["budget", "--ledger", "ledger.sqlite"]) == 0
    printed = dict(re.findall(r"^([\w-]+): ε = ([\d.]+)", capsys.readouterr().out, re.MULTILINE))
    assert printed.keys() == recorded["totals"].keys()
    for name, total in recorded["totals"].items():
        # A tighter accountant may lower a total, but not below that of the same runs fixed beforehand.
        ledger = Ledger(Path("ledger.sqlite"))
        queries = [query for charge in ledger.charges(name) if charge.released for query in charge.queries]
        assert (
            run_epsilon(queries, ledger.total(name).delta) - 1e-12
            <= float(printed[name])
            < total + 10 ** (math.floor(math.log10(total)) - 2)
        )


@pytest.mark.parametrize(("run", "given"), [("image", "public.parquet"), ("text", "onion")])
def test_a_model_predicts(run, given, capsys):
    assert main(["predict", "--model", f"{run}/release/model", given]) == 0
    assert len(capsys.readouterr().out.splitlines()) >= (61 if run == "image" else 2)


def test_a_model_starts_a_new_run_with_its_lineage():
    start = ["--model.name", "./warm/release/model"]
    assert mixmin("run", "warm", "--output", "next", *start, "--mixture.method", "uniform") == 0
    assert stated("next")["epsilon"] == 3


@since_the_second
def test_a_config_that_is_refused_does_not_settle_an_old_folders_defaults():
    before = charges()
    assert mixmin("run", "table", "--model.name", "mlp") != 0
    assert (mixmin("run", "table"), charges()) == (0, before)

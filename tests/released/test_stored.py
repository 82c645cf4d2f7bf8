"""What a release stored opens whole, and nothing that was paid for is paid for again.

These go through the commands and the ledger's file alone, so that no refactoring has to touch them.
"""

import hashlib
import json
import math
import re
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from mixmin.cli import main
from tests.second_accountant import epsilon_of_statement

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.gz"))


@pytest.fixture(autouse=True, params=ARCHIVES, ids=lambda path: path.name)
def recorded(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="tar")
    monkeypatch.chdir(tmp_path)
    return json.loads(request.param.with_suffix("").with_suffix(".json").read_text())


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
        if file not in (release / "privacy.json", release / "README.md")
    }


def stated(run):
    return json.loads(Path(run, "release/privacy.json").read_text())


def guarantee(run):
    return [stated(run)[key] for key in ("private", "epsilon", "delta", "unit", "mechanisms")]


@pytest.mark.parametrize("run", ["image", "text", "warm"])
def test_a_finished_run_is_reused_at_no_cost(run):
    before = charges(), results(run), guarantee(run)
    for command in ("check", "run", "learn_weights", "pretrain", "finetune", "evaluate", "report"):
        assert mixmin(command, run) == 0, command
    assert (charges(), results(run), guarantee(run)) == before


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
    before, learned = charges(), stated(run)["mechanisms"]
    weights = json.loads(Path(run, "release/weights.json").read_text())["weights"]
    assert mixmin("run", run) == 0
    assert charges()[:-1] == before
    assert charges()[-1][1] == "finetune"
    assert json.loads(Path(run, "release/weights.json").read_text())["weights"] == weights
    assert stated(run)["mechanisms"][: len(learned)] == learned
    assert 0.97 < epsilon_of_statement(stated(run)) <= stated(run)["epsilon"] == 1
    assert stated(run)["all_runs"]["epsilon"] <= 1


def test_a_finished_sweep_is_reused_at_no_cost(recorded):
    before = charges(), results("sweep"), guarantee("sweep")
    assert mixmin("sweep", "sweep", *recorded["sweep"]) == 0
    assert mixmin("evaluate", "sweep") == 0
    assert (charges(), results("sweep"), guarantee("sweep")) == before


def test_budget_gives_the_same_totals(recorded, capsys):
    assert main(["budget", "--ledger", "ledger.sqlite"]) == 0
    printed = dict(re.findall(r"^(\w+): ε = ([\d.]+)", capsys.readouterr().out, re.MULTILINE))
    assert printed.keys() == recorded["totals"].keys()
    for name, total in recorded["totals"].items():
        assert total - 1e-9 <= float(printed[name]) < total + 10 ** (math.floor(math.log10(total)) - 2)


@pytest.mark.parametrize(("run", "given"), [("image", "public.parquet"), ("text", "onion")])
def test_a_model_predicts(run, given, capsys):
    assert main(["predict", "--model", f"{run}/release/model", given]) == 0
    assert len(capsys.readouterr().out.splitlines()) >= (61 if run == "image" else 2)


def test_a_model_starts_a_new_run_with_its_lineage():
    start = ["--model.name", "./warm/release/model"]
    assert mixmin("run", "warm", "--output", "next", *start, "--mixture.method", "uniform") == 0
    assert stated("next")["epsilon"] == 3

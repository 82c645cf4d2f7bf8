"""From format 1 to format 2."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from mixmin import migration
from mixmin.cli import main
from tests.released.test_stored import charges, results, unpack

pytestmark = pytest.mark.slow


@pytest.fixture
def stored(tmp_path, monkeypatch):
    unpack("0.2.0", tmp_path / "stored")
    monkeypatch.chdir(tmp_path / "stored")
    return tmp_path / "stored"


def dump(path):
    with closing(sqlite3.connect(path)) as database:
        return list(database.iterdump())


def test_the_backups_hold_what_was_there_and_keep_the_keys_secret(stored):
    ledger, state = dump("ledger.sqlite"), Path("table/private/run.json").read_bytes()
    assert main(["run", "--config", "table.yaml"]) == 0
    (backup,) = stored.glob("ledger.sqlite.format-1-*")
    assert (dump(backup), backup.stat().st_mode & 0o777) == (ledger, 0o600)
    assert Path("table/private/format-1/run.json").read_bytes() == state
    assert json.loads(Path("table/private/run.json").read_text())["format"] == 2


@pytest.mark.parametrize(("run", "more"), [("auto", []), ("sweep", ["--on-private", "--yes"])])
def test_a_kill_at_any_step_loses_nothing(stored, tmp_path, monkeypatch, run, more):
    """A copy is what a kill would leave: with the ledger's journal, and with files half written."""
    command = ["sweep", "--grid", "finetune.learning_rate=0.1,0.01"] if more else ["run"]
    command += ["--config", f"{run}.yaml", *more]
    for other in stored.glob("*/release"):
        if other.parent.name != run:
            shutil.rmtree(other.parent)
    before, states = (charges(), results(run)), []

    def watch(patch, owner, name, is_wanted):
        original = getattr(owner, name)

        def watched(*arguments):
            if is_wanted(*arguments):
                states.append(shutil.copytree(stored, tmp_path / str(len(states))))
            return original(*arguments)

        patch.setattr(owner, name, watched)

    def is_migrating(source, target):
        state = json.loads((stored / run / "private/run.json").read_text())
        return state["format"] == 1 and "cache" not in source.parts

    with monkeypatch.context() as patch:
        watch(patch, Path, "replace", lambda *paths: is_migrating(*paths) or "format-1" in str(paths[1]))
        watch(patch, migration.ledger, "_convert", lambda _, charge: charge["id"] in (1, 20))
        assert main(command) == 0
    assert len(states) >= 6
    for state in states:
        monkeypatch.chdir(state)
        assert main(command) == 0
        assert (charges(), results(run)) == before


def test_other_code_never_resumes_with_the_old_noise(tmp_path, monkeypatch, capsys):
    unpack("0.1.0", tmp_path)
    monkeypatch.chdir(tmp_path)
    before = charges()
    assert main(["run", "--config", "killed.yaml"]) == 3
    assert "the version of mixmin" in capsys.readouterr().err
    assert charges() == before
    assert main(["run", "--config", "killed.yaml", "--rerun"]) == 0
    assert len(charges()) == len(before) + 1
    assert not any(key for _, _, key, _ in charges())
    assert Path("killed/release/model").is_dir()

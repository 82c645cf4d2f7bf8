"""Runs that die go on, with no extra charge, no lost one, and the result of an unbroken run."""

import errno
import itertools
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import mixmin
from mixmin import InputError, PrivacyRefusal
from mixmin.cli import main
from mixmin.privacy.ledger import Ledger
from mixmin.storage import digest_files
from mixmin.training import checkpoint, loop
from tests.tiny import configure, write_private

pytestmark = pytest.mark.slow

SEEDED = {"privacy__insecure_seed": 3, "private__num_units": None}


@pytest.fixture
def _checkpoint_every_step(monkeypatch):
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", True)


def fail_at_call(patch, owner, name, number, error=KeyboardInterrupt, *, after=False):
    original, calls = getattr(owner, name), itertools.count(1)

    def failing(*arguments, **options):
        due = next(calls) == number
        result = original(*arguments, **options) if after or not due else None
        if due:
            raise error
        return result

    patch.setattr(owner, name, failing)


def die(config, *where, **when):
    with pytest.MonkeyPatch.context() as patch:
        fail_at_call(patch, *where, **when)
        with pytest.raises((KeyboardInterrupt, OSError)):
            mixmin.run(config)


@pytest.mark.usefixtures("_checkpoint_every_step")
def test_a_run_that_dies_at_every_turn_ends_as_an_unbroken_one(fresh, charges):
    settings = SEEDED | {
        "finetune__method": "full",
        "finetune__augmentation": "jitter",
        "finetune__sample_rate": 0.1,
    }
    config, ledger = configure(fresh, **settings), fresh.parent / "unbroken.sqlite"
    unbroken = mixmin.run(
        configure(fresh, output=fresh.parent / "unbroken", privacy__ledger=ledger, **settings)
    )
    full_disk = OSError(errno.ENOSPC, "No space left on device")
    turns = [
        ((Ledger, "charge", 1), {"after": True}),
        ((Ledger, "finish", 1), {}),
        ((Ledger, "finish", 1), {"after": True}),
        ((shutil, "copyfile", 1, full_disk), {"after": True}),
        ((loop._Trainer, "step", 2), {"after": True}),
        ((shutil, "copyfile", 1, full_disk), {}),
        ((Ledger, "charge", 1), {"after": True}),
        ((loop._Trainer, "step", 3), {"after": True}),
        ((Ledger, "finish", 1), {}),
        ((Ledger, "finish", 1), {"after": True}),
        ((shutil, "copytree", 1, full_disk), {"after": True}),
    ]
    for where, when in turns:
        die(config, *where, **when)
        for entry in (fresh.parent / "run/not-private").glob("*"):
            assert entry.name in ("README.md", "privacy.json") or digest_files(entry) == digest_files(
                unbroken / entry.name
            )
    assert digest_files(mixmin.run(config)) == digest_files(unbroken)
    assert [(charge.stage, charge.key) for charge in charges()] == [
        ("learn_weights", None),
        ("finetune", None),
    ]


def test_a_killed_process_leaves_no_lock_and_keeps_its_charge(fresh, charges):
    script = (
        "import os, sys, mixmin; from mixmin.privacy.ledger import Ledger;"
        "Ledger.finish = lambda *_: os.kill(os.getpid(), 9); mixmin.run(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, fresh], check=False).returncode == -signal.SIGKILL
    assert [charge.key is not None for charge in charges()] == [True]
    assert not (fresh.parent / "run/release").exists()
    mixmin.run(fresh)
    assert len(charges()) == 2


@pytest.mark.parametrize("change", ["settings", "version", "source"])
def test_an_open_key_is_never_used_for_other_gradients(fresh, charges, monkeypatch, change):
    die(configure(fresh), Ledger, "finish", 2)
    first_key = charges()[-1].key
    config = configure(fresh, finetune__clip_norm=2 if change == "settings" else 1)
    if change == "version":
        monkeypatch.setattr(mixmin, "__version__", "99")
    if change == "source":
        monkeypatch.setattr("mixmin.runs.status.source_digest", lambda: "edited")
    with pytest.raises(PrivacyRefusal, match=r"clip_norm|version"):
        mixmin.run(config)
    with monkeypatch.context() as patch:
        fail_at_call(patch, Ledger, "finish", 1)
        with pytest.raises(KeyboardInterrupt):
            mixmin.run(config, rerun=True)
    assert charges()[1].key is None
    assert charges()[2].key not in (None, first_key)
    mixmin.run(config, rerun=True)
    assert len(charges()) == 3


@pytest.mark.usefixtures("_checkpoint_every_step")
def test_a_damaged_checkpoint_is_reported_and_kept(fresh, charges):
    fresh = configure(fresh, finetune__method="full")  # A head is refitted, and keeps no checkpoint.
    die(fresh, Ledger, "finish", 2)
    (file,) = (fresh.output / "private/checkpoints").rglob("*.safetensors")
    file.write_bytes(damaged := file.read_bytes()[:-4] + b"oops")
    with pytest.raises(InputError, match="damaged"):
        mixmin.run(fresh)
    assert file.read_bytes() == damaged
    file.unlink()
    mixmin.run(fresh)
    assert len(charges()) == 2


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt, 130), (OSError(errno.ENOSPC, "No space left"), 2)]
)
def test_the_command_says_how_to_go_on(fresh, monkeypatch, capsys, error, status):
    fail_at_call(monkeypatch, Path, "write_text", 1, error)
    assert main(["run", "--config", str(fresh)]) == status
    assert "Run the same command again" in capsys.readouterr().err


def test_a_resumed_stage_reads_no_units_but_those_it_was_charged_for(fresh):
    die(configure(fresh, mixture__method="uniform"), Ledger, "finish", 1)
    write_private(test := fresh.parent / "test.parquet", num_units=20, seed=9, prefix="other-")
    with pytest.raises(PrivacyRefusal, match="the partition"):
        mixmin.run(configure(fresh, mixture__method="uniform", private__test__path=test))


def test_a_ledger_from_before_the_last_charge_is_refused(fresh):
    die(configure(fresh), Ledger, "charge", 2)
    backup = (fresh.parent / "ledger.sqlite").read_bytes()
    die(configure(fresh), Ledger, "finish", 1)
    (fresh.parent / "ledger.sqlite").write_bytes(backup)
    with pytest.raises(PrivacyRefusal, match="older copy"):
        mixmin.run(fresh)


def test_a_copy_of_the_folder_leaves_the_originals_charge_open(fresh, charges):
    die(configure(fresh), Ledger, "charge", 2)
    shutil.copytree(fresh.parent / "run", fresh.parent / "copy")
    die(configure(fresh), Ledger, "finish", 1)
    mixmin.run(configure(fresh, output=fresh.parent / "copy", finetune__clip_norm=2), rerun=True)
    mixmin.run(fresh)
    assert [bool(charge.output) for charge in charges()] == [True] * 3

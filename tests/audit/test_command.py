import json
import shutil

import pytest

import mixmin
from audit.cli import main
from experiments.harness.planted_bugs import planted
from mixmin.privacy.ledger import Ledger
from mixmin.storage import digest_files
from tests import tiny

pytestmark = pytest.mark.slow

SMALL = {
    "weights": ["--runs", "10", "--background", "8"],
    "finetune": ["--gradient-canaries", "400", "--input-canaries", "0", "--background", "8"],
    "pipeline": ["--runs", "1"],
}


@pytest.fixture
def settings(tmp_path):
    own = {"output": tmp_path / "run", "privacy.ledger": tmp_path / "ledger.sqlite"}
    return own | {"proxies.steps": 5, "finetune.sample_rate": 1, "finetune.steps": 2}


@pytest.fixture
def audit(image_file, settings):
    flags = [f"--{key}={value}" for key, value in settings.items()]
    return lambda game, *more: main(
        [game, "--config", str(image_file), *flags, *SMALL[game], *map(str, more)]
    )


def test_an_audit_is_listed_apart_and_leaves_the_run_as_it_was(image_file, settings, audit, tmp_path, capsys):
    config = mixmin.load_config(image_file, settings)
    release, ledger = mixmin.run(config), Ledger(tmp_path / "ledger.sqlite")
    released, charges, total = digest_files(release), ledger.charges("tiny"), ledger.total("tiny")

    # A false alarm is as rare as the confidence says, and these runs are not seeded.
    assert audit("weights", "--confidence", 0.999999) == audit("finetune", "--confidence", 0.999999) == 0

    *before, weights, finetune = ledger.charges("tiny")
    assert (before, ledger.total("tiny")) == (charges, total)
    assert (weights.stage, finetune.stage) == ("audit_weights", "audit_finetune")
    assert not any(
        charge.released or charge.key or charge.run == charges[0].run for charge in (weights, finetune)
    )
    assert digest_files(mixmin.run(config)) == released
    assert len(ledger.charges("tiny")) == len(charges) + 2

    folder = tmp_path / "run" / "private" / "audits"
    assert (folder / "weights.png").read_bytes().startswith(b"\x89PNG")
    results = json.loads((folder / "weights.json").read_text())
    expected = {"format": 1, "game": "weights", "claimed_epsilon": 1, "delta": 1e-5, "verdict": "pass"}
    assert expected.items() <= results.items()
    assert [row["canary"] for row in results["rows"]] == ["natural", "largest gradient", "worst case"]
    assert all({"view", "bound", "ceiling", "without_noise"} <= row.keys() for row in results["rows"])
    assert "pass (weak)" in capsys.readouterr().out


def test_a_violation_is_exit_status_3(audit, capsys):
    with planted("no clipping"):
        assert audit("finetune") == 3
    assert "VIOLATION" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["file", "public set", "made up"])
def test_other_data_leaves_the_private_data_and_the_ledger_alone(audit, tmp_path, kind):
    tiny.write_private(tmp_path / "public.parquet", num_units=60, seed=5)
    game, flags = {
        "file": ("weights", ["--stand-in", tmp_path / "public.parquet"]),
        "public set": ("finetune", ["--stand-in", "corners", "--private.unit", "null"]),
        "made up": ("pipeline", []),
    }[kind]
    assert (
        audit(game, *flags, "--private.path", tmp_path / "missing.parquet", "--privacy.insecure_seed", 0) == 0
    )
    assert not (tmp_path / "ledger.sqlite").exists()
    assert {entry.name for entry in (tmp_path / "run").iterdir()} == {"private"}
    (file,) = (tmp_path / "run" / "private" / "audits").glob("*.json")
    assert json.loads(file.read_text())["data"] != "private"


@pytest.mark.parametrize(
    ("game", "flags", "message"),
    [
        ("weights", ["--runs", 0], "--runs must be at least 1"),
        ("weights", ["--confidence", 95], "--confidence must be"),
        ("weights", ["--mixture.method", "uniform"], "no weights are learned"),
        ("weights", ["--stand-in", "nowhere"], "none of the public sets"),
        ("weights", ["--stand-in", "corners"], "has no unit"),
        ("weights", ["--private.path", "missing.parquet"], "missing.parquet"),
        ("finetune", ["--gradient-canaries", 0], "cannot both be 0"),
        ("pipeline", ["--privacy.epsilon", "inf"], "no claim to audit"),
    ],
)
def test_bad_input_is_explained_and_not_listed(audit, tmp_path, capsys, game, flags, message):
    assert audit(game, *flags) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "ledger.sqlite").exists()


def test_the_private_file_is_no_stand_in_for_itself(audit, image_file, tmp_path, capsys):
    private = shutil.copy(image_file.with_name("private.parquet"), tmp_path)
    (tmp_path / "link.parquet").symlink_to(private)
    assert audit("weights", "--private.path", private, "--stand-in", tmp_path / "link.parquet") == 2
    assert "names the private data" in capsys.readouterr().err


def test_a_stand_in_does_not_hide_that_a_public_set_reads_private_files(audit, image_file, capsys):
    wide, stand_in = image_file.with_name("p*.parquet"), image_file.with_name("public.parquet")
    assert audit("weights", "--public.corners.path", wide, "--stand-in", stand_in) == 3
    assert "which is private data" in capsys.readouterr().err

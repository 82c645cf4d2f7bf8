import csv
import io
import subprocess
import sys

import pytest

from mixmin import load_config
from mixmin.cli import COMMANDS, main
from tests.tiny import pictures

SLOW_IMPORTS = {
    "torch",
    "timm",
    "transformers",
    "opacus",
    "cvxpy",
    "sklearn",
    "datasets",
    "scipy",
    "matplotlib",
}


def test_help_imports_nothing_slow():
    script = f"""
import contextlib, runpy, sys
for name in ("learn_weights", "pretrain", "finetune"):
    sys.argv = ["", "--help"]
    with contextlib.suppress(SystemExit):
        runpy.run_module("mixmin." + name, run_name="__main__")
from mixmin.cli import COMMANDS, main
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
sys.exit(", ".join({SLOW_IMPORTS} & sys.modules.keys()) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("usage: mixmin") == 3 + len(COMMANDS)
    assert "--privacy.epsilon" in done.stdout


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--privacy.epsilom", "2"], "privacy.epsilom: unknown key; did you mean 'epsilon'?"),
        (["--privacy.epsilon", "nan"], "privacy.epsilon"),
        (["--finetune.sample_rate=1.5"], "finetune.sample_rate"),
        (["--privacy.epsilon"], "needs a value"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(fresh, capsys, flags, named):
    assert main(["learn_weights", "--config", str(fresh), *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line


def test_a_refusal_is_status_3(finished, capsys):
    assert main(["finetune", "--config", str(finished), "--finetune.clip_norm", "2"]) == 3
    assert "finetune.clip_norm" in capsys.readouterr().err


@pytest.mark.parametrize("data", ["images", "text"])
def test_init_writes_a_valid_config_and_overwrites_nothing(tmp_path, data):
    file = tmp_path / "new/run.yaml"
    assert main(["init", str(file), "--data", data]) == 0
    assert load_config(file).privacy.epsilon == 1
    assert main(["init", str(file)]) == 2


@pytest.mark.in_parallel
def test_check_prints_the_plan_and_spends_nothing(fresh, capsys):
    copy = ["--public.corners.path", str(fresh.parent / "private.parquet")]
    assert main(["check", "--config", str(fresh), *copy]) == 3
    assert "which is private data" in capsys.readouterr().err
    assert main(["check", "--config", str(fresh)]) == 0
    printed = capsys.readouterr()
    for words in ("weights    20%", "Noise", "55.4%", "Rough time", "fast clipping rule"):
        assert words in printed.out
    assert not (fresh.parent / "ledger.sqlite").exists()
    assert not (fresh.parent / "run/release").exists()


def test_check_refuses_proxies_that_cannot_be_built(fresh, capsys):
    assert main(["check", "--config", str(fresh), "--proxies.args", "{wdth: 4}"]) == 2
    assert "wdth" in capsys.readouterr().err


def test_budget_lists_charges_and_the_total(finished, capsys):
    assert main(["budget", "--config", str(finished)]) == 0
    printed = capsys.readouterr().out
    assert "tiny: ε = 0.999" in printed
    assert printed.count(" finished\n") == 2


def test_predict_takes_files_folders_and_tables(finished, capsys):
    (folder := finished.parent / "new").mkdir()
    for number, image in enumerate(pictures(200, seed=0)["image"][:2]):
        (folder / f"{number}.png").write_bytes(image)
    inputs = [folder / "0.png", folder, finished.parent / "public.parquet"]
    assert main(["predict", "--model", str(finished.parent / "run/release/model"), *map(str, inputs)]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert (list(rows[0]), len(rows)) == (["input", "alpha", "beta"], 203)
    assert [float(rows[place]["alpha"]) for place in (1, 3)] == pytest.approx(
        [float(rows[0]["alpha"])] * 2, abs=1e-5
    )

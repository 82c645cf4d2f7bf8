"""What the manual shows is what a program may rely on."""

import re
import runpy
from pathlib import Path
from pkgutil import resolve_name

import pytest

PAGES = [Path(__file__).parents[1] / "README.md", *sorted((Path(__file__).parents[1] / "docs").glob("*.md"))]
SHOWN = {
    name
    for page in PAGES
    for name in re.findall(r"(?<![\w/.-])mixmin(?:\.\w+)+", page.read_text())
    if not name.endswith((".json", ".STAGE"))
}


def test_the_names_are_found():
    assert {"mixmin.DPSGD", "mixmin.run", "mixmin.finetune.finetune"} <= SHOWN


@pytest.mark.parametrize("name", sorted(SHOWN))
def test_a_name_that_is_shown_exists(name):
    assert resolve_name(name) is not None


@pytest.mark.parametrize("stage", ["learn_weights", "pretrain", "finetune", "evaluate"])
@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_a_stage_runs_as_a_module(stage, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["", "--help"])
    with pytest.raises(SystemExit):
        runpy.run_module(f"mixmin.{stage}", run_name="__main__")
    assert f"usage: mixmin {stage}" in capsys.readouterr().out

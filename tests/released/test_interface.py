"""A program written against a release keeps working: all that it offered is there, and means the same."""

import json
import runpy
from pathlib import Path

import pytest

import audit.cli
import mixmin.cli
from tests.released import interface

RELEASES = [json.loads(file.read_text()) for file in sorted(Path(__file__).parent.glob("*.json"))]


def offered(section):
    return [pytest.param(*entry, id=entry[0]) for release in RELEASES for entry in release[section].items()]


@pytest.mark.parametrize(("name", "released"), offered("python"))
def test_a_function_takes_what_it_took(name, released):
    today = interface.describe(name)
    for kind in ("bases", "members"):
        assert set(released.get(kind, ())) <= set(today.get(kind, ()))
    before, now = released.get("parameters", []), today.get("parameters", [])
    positional = [one[0] for one in before if one[1] != "KEYWORD_ONLY"]
    assert [one[0] for one in now if one[1] != "KEYWORD_ONLY"][: len(positional)] == positional
    defaults = {name: default for name, _, default in now}
    for parameter, _, default in before:
        assert default in (defaults.pop(parameter), "required")
    assert "required" not in defaults.values()


@pytest.mark.parametrize(
    ("main", "command", "released"),
    [
        pytest.param(main, *entry.values, id=f"{program} {entry.id}")
        for program, main in (("mixmin", mixmin.cli.main), ("mixmin-audit", audit.cli.main))
        for entry in offered(program)
    ],
)
def test_a_command_keeps_its_flags(main, command, released):
    today = interface.flags(main, command)
    assert released.keys() <= today.keys()
    for flag, choices in released.items():
        assert not today[flag] or set(choices) <= set(today[flag])


@pytest.mark.parametrize("stage", ["learn_weights", "pretrain", "finetune", "evaluate"])
@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_a_stage_runs_as_a_module(stage, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["", "--help"])
    with pytest.raises(SystemExit):
        runpy.run_module(f"mixmin.{stage}", run_name="__main__")
    assert f"usage: mixmin {stage}" in capsys.readouterr().out


def test_a_config_key_keeps_its_default_and_its_words():
    """Stored runs list only the keys that differ from their defaults, so they could not tell a new one."""
    today = interface.config_keys()
    for release in RELEASES:
        for key, released in release["config"].items():
            assert released["default"] in (today[key]["default"], "required"), key
            assert set(released["words"]) <= set(today[key]["words"]), key

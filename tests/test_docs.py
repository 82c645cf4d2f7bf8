"""The manual's commands, configs, code and links, and the shipped configs."""

import argparse
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

import audit.cli
import experiments.__main__
import mixmin.cli
from docs import write_commands
from mixmin import load_config
from mixmin.commands import options
from mixmin.config.reference import as_markdown
from tests.tiny import write_private, write_run

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- ((?:needs|run by) [^\n]*) -->\n)?```(\w*)\n(.*?)```", re.DOTALL)
PROGRAMS = {"mixmin": mixmin.cli.main, "mixmin-audit": audit.cli.main}


def runnable(page):
    found = BLOCK.findall(page.read_text())
    return [block for reason, language, block in found if language in ("sh", "python") and not reason]


def blocks(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [(page.name, block) for page in PAGES for block in pattern.findall(page.read_text())]


def commands():
    lines = [line for _, block in blocks("sh") for line in block.replace("\\\n", " ").splitlines()]
    ours = r"(?:\S*/)?(mixmin(?:-audit)?|python -m (?:mixmin\S*|audit|experiments)) (.*)"
    return [found.groups() for line in lines if (found := re.fullmatch(ours, line.strip()))]


class Parsed(Exception):
    pass


@pytest.mark.parametrize(("program", "arguments"), commands())
def test_a_command_is_understood(program, arguments, tmp_path, monkeypatch):
    """Each is stopped once its options have been parsed, and its overrides are tried on a real config."""
    parse, with_overrides, overrides = argparse.ArgumentParser.parse_args, options.parse_yaml, []
    words = shlex.split(arguments, comments=True)

    def parse_and_stop(parser, argv=None):
        found = parse(parser, argv)
        chooses_only = (
            list(argv or ()) == words[:1]
            and len(vars(found)) == 1
            and not program.startswith("python -m mixmin.")
        )
        if chooses_only:
            return found
        raise Parsed

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setattr(
        options, "parse_yaml", lambda value, flag: overrides.append((flag[2:], with_overrides(value, flag)))
    )
    if program.startswith("python -m mixmin."):
        program, words = "mixmin", [program.rpartition(".")[2], *words]
    monkeypatch.setattr("sys.argv", [program, *words])
    module = (
        audit.cli if "audit" in program else experiments.__main__ if "experiments" in program else mixmin.cli
    )
    with pytest.raises(Parsed):
        module.main()
    if overrides:
        load_config(write_run(tmp_path), dict(overrides))


@pytest.mark.parametrize(
    "file", sorted((ROOT / "experiments/configs").glob("*.yaml")), ids=lambda file: file.name
)
def test_a_shipped_config_is_valid(file):
    assert load_config(file).privacy.epsilon > 0


@pytest.mark.parametrize(("page", "block"), [pair for pair in blocks("yaml") if "grid.yaml" not in pair[1]])
def test_an_example_holds_only_known_keys(page, block, tmp_path):
    """Examples are parts of a config, so keys may be missing, and nothing else may be wrong."""
    (tmp_path / "part.yaml").write_text(block)
    assert isinstance(yaml.safe_load(block), dict)
    try:
        load_config(tmp_path / "part.yaml")
    except mixmin.InputError as error:
        complaints = str(error).splitlines()
    else:
        complaints = []
    assert [line for line in complaints if not line.endswith("is required")] == []


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run, with the further columns and files that the pages speak of."""
    folder = tmp_path_factory.mktemp("trained")
    config = write_run(folder, proxies={"steps": 3, "args": {"width": 4}}, evaluation={"resamples": 200})
    table = pq.read_table(folder / "private.parquet")
    units = np.arange(len(table)) % 300
    table = table.append_column("sex", [np.where(units % 2, "F", "M")]).append_column(
        "age", [20 + units % 70]
    )
    pq.write_table(table, folder / "private.parquet")
    write_private(folder / "other_hospital.parquet", num_units=60, seed=2, prefix="other-")
    mixmin.run(config)
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=lambda page: page.name)
def test_a_pages_commands_and_code_run_in_order(page, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path, dirs_exist_ok=True))
    names = {}
    for _, language, block in BLOCK.findall(page.read_text()):
        if language == "yaml" and (named := re.match(r"# (\S+\.yaml)\n", block)):
            Path(named[1]).write_text(block)
        elif language == "python" and block in runnable(page):
            exec(block, names)
        elif language == "sh" and block in runnable(page):
            for line in block.replace("\\\n", " ").splitlines():
                program, *words = shlex.split(line.replace("python -m mixmin.", "mixmin "), comments=True)
                if program == "cd":
                    monkeypatch.chdir(*words)
                elif program in PROGRAMS:
                    assert PROGRAMS[program](words) == 0, line
                else:
                    subprocess.run(line, shell=True, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_block_that_is_not_run_here_says_why(page):
    for reason, _, _ in BLOCK.findall(page.read_text()):
        assert reason in ("", "needs your data") or (ROOT / reason.removeprefix("run by ")).is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_generated_pages_are_current():
    assert (ROOT / "docs/commands.md").read_text() == write_commands.as_markdown()
    assert (ROOT / "docs/config.md").read_text().endswith(as_markdown())

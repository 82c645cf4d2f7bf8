"""docs/tables.md, in order."""

import re
import shlex
from pathlib import Path

from mixmin.cli import main
from tests.tables.wards import stays

PAGE = Path(__file__).parents[2] / "docs" / "tables.md"


def test_the_recipe_leads_from_a_file_to_a_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    stays(200, 0).to_csv("stays.csv", index=False)
    stays(200, 1).assign(site=["north", "south"] * 100).to_csv("public.csv", index=False)
    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        if language == "yaml":
            Path("run.yaml").write_text(block + "evaluation: {resamples: 100, geometry: false}\n")
        elif language == "python":
            exec(block, {})
        else:
            assert not any(main(shlex.split(line)[1:]) for line in block.splitlines())
    assert len(Path("predictions.csv").read_text().splitlines()) == 201
    assert (tmp_path / "release" / "privacy.json").exists()

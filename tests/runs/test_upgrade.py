"""A stage that a release began and never finished."""

import tarfile
from pathlib import Path

from mixmin.cli import main
from tests.released.test_stored import ARCHIVES, charges


def test_other_code_never_resumes_with_the_old_noise(tmp_path, monkeypatch, capsys):
    with tarfile.open(ARCHIVES[0]) as archive:
        archive.extractall(tmp_path, filter="tar")
    monkeypatch.chdir(tmp_path)
    before = charges()
    assert main(["run", "--config", "killed.yaml"]) == 3
    assert "the version of mixmin" in capsys.readouterr().err
    assert charges() == before
    assert main(["run", "--config", "killed.yaml", "--rerun"]) == 0
    assert len(charges()) == len(before) + 1
    assert not any(key for _, _, key, _ in charges())
    assert Path("killed/release/model").is_dir()

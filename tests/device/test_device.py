"""The played device cannot be taken out of torch again, so its tests get a process of their own."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["on_device_steps.py"])
def test_on_an_accelerator(name, tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path, Path(__file__).with_name(name)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr

"""The played device cannot be taken out of torch again, so its tests get a process of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_on_an_accelerator(tmp_path):
    files = sorted(Path(__file__).parent.glob("on_device_*.py"))
    command = [sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path, *files]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr

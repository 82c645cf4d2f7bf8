"""Importing and calling the package leaves the host's process as it was."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.text import tiny

pytestmark = pytest.mark.slow

PROGRAM = """
import csv, logging, sys
from PIL import PngImagePlugin
import numpy, torch, transformers
from huggingface_hub.utils import are_progress_bars_disabled

def state():
    loggers = map(logging.getLogger, ["", "mixmin", "transformers"])
    return {
        "logging": [(one.level, [*one.handlers]) for one in loggers],
        "bars": (transformers.logging.is_progress_bar_enabled(), are_progress_bars_disabled()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype(),
                  torch.backends.mkldnn.enabled, torch.backends.mkldnn.matmul.fp32_precision,
                  torch.are_deterministic_algorithms_enabled()),
        "torch's generator": torch.get_rng_state().tolist(),
        "numpy": numpy.random.get_state()[1].tolist(),
        "limits": (csv.field_size_limit(), PngImagePlugin.MAX_TEXT_CHUNK),
        "streams": (sys.stdout, sys.stderr),
    }

before = state()
import mixmin, mixmin.data.images.decode, mixmin.data.tables.delimited as delimited
import pytest
delimited.split_line("a,b", ",")
mixmin.run(mixmin.load_config(sys.argv[1], {"finetune.steps": 1, "finetune.sample_rate": 0.5}))
assert "opacus" in sys.modules and "mixmin.commands.allocator" not in sys.modules
changed = [name for name, value in state().items() if value != before[name]]
assert not changed, changed
"""


def test_a_run_leaves_logging_torch_and_the_allocator_alone(tmp_path):
    own = ("TRANSFORMERS_VERBOSITY", "HF_HUB_DISABLE_PROGRESS_BARS")
    subprocess.run(
        [sys.executable, "-c", PROGRAM, tiny.write_run(tmp_path)],
        check=True,
        cwd=Path(__file__).parents[1],
        env={name: value for name, value in os.environ.items() if name not in own},
    )

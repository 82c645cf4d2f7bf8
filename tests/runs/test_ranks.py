"""Two real gloo processes against one."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from mixmin.cli import main


def torchrun(*arguments):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc_per_node=2",
    ]
    return subprocess.run(
        [*launcher, "-m", "mixmin", *arguments], capture_output=True, text=True, timeout=600, check=False
    )


def test_two_processes_give_the_result_of_one(fresh, charges):
    def options(name):
        # SGD, since Adam would blow up the rounding error of a gradient that is zero in theory.
        settings = {
            "config": fresh,
            "output": fresh.parent / name,
            "compute.cache": fresh.parent / f"cache-{name}",
            "compute.physical_batch_size": 16,
            "privacy.insecure_seed": 0,
            "private.num_units": "null",
            "proxies": "{steps: 4, args: {width: 4}}",
            "pretrain.optimizer": "sgd",
            "finetune": "{method: full, steps: 3, sample_rate: 0.2, augmentation: jitter, optimizer: sgd}",
            "finetune.refit_share": 0.2,
            "finetune.refit_steps": 2,
        }
        return [f"--{key}={value}" for key, value in settings.items()]

    done = torchrun("run", *options("two"))
    assert done.returncode == 0, done.stderr
    assert len(charges()) == 2
    assert main(["run", *options("one")]) == 0
    one, two = (fresh.parent / name / "not-private" for name in ("one", "two"))
    assert (one / "privacy.json").read_text() == (two / "privacy.json").read_text()
    weights = [
        json.loads((release / "weights.json").read_text())["weights"]["alpha"] for release in (one, two)
    ]
    assert weights[0] == pytest.approx(weights[1], abs=1e-4)
    for name in ("backbone", "model"):
        torch.testing.assert_close(
            *(load_file(release / name / "model.safetensors") for release in (one, two)), atol=1e-4, rtol=1e-3
        )

"""Two real gloo processes against one."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from mixmin.cli import main
from mixmin.privacy.mechanism import GaussianMechanism
from tests.runs.test_crashes import fail_at_call

pytestmark = pytest.mark.slow


def torchrun(*arguments):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"]
    done = subprocess.run(
        [sys.executable, *launcher, *arguments], capture_output=True, text=True, timeout=600, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_arguments(config, name, settings):
    # SGD, since Adam would blow up the rounding error of a gradient that is zero in theory.
    settings = settings | {
        "config": config,
        "output": config.parent / name,
        "compute.cache": config.parent / f"cache-{name}",
        "privacy.insecure_seed": 0,
        "pretrain.optimizer": "sgd",
        "finetune.optimizer": "sgd",
    }
    return ["run", *(f"--{key}={value}" for key, value in settings.items())]


def test_two_processes_give_the_result_of_one(fresh, charges):
    settings = {
        "compute.physical_batch_size": 16,
        "private.num_units": "null",
        "proxies": "{steps: 4, args: {width: 4}}",
        "finetune": "{method: full, steps: 3, sample_rate: 0.2, augmentation: jitter}",
        "finetune.refit_share": 0.2,
        "finetune.refit_steps": 2,
    }
    # The two take up a stage that one began, and then begin one themselves.
    with pytest.MonkeyPatch.context() as patch:
        fail_at_call(patch, GaussianMechanism, "add_noise", 2)
        assert (
            main([*run_arguments(fresh, "two", settings), f"--compute.cache={fresh.parent / 'other'}"]) == 130
        )
    torchrun("-m", "mixmin", *run_arguments(fresh, "two", settings))
    assert len(charges()) == 2
    assert main(run_arguments(fresh, "one", settings)) == 0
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


_SWEEP_AND_EVALUATE = """
import sys
from mixmin.cli import main

config = ["--config", sys.argv[1], "--proxies.steps=4"]
sweep = ["--output", sys.argv[2], "--split.validation=0.2", "--on-private", "--yes", "--grid", "seed=1,2"]
for command in (["run"], ["evaluate", "--release", "--resamples=100"], ["sweep", *sweep]) * 2:
    assert main([*command, *config]) == 0
"""


def test_two_processes_pay_once_for_metrics_and_for_a_sweep(fresh, charges):
    (job := fresh.parent / "job.py").write_text(_SWEEP_AND_EVALUATE)
    torchrun(job, fresh, fresh.parent / "sweep")
    trained = ["learn_weights", "finetune"]
    assert [charge.stage for charge in charges()] == [*trained, "test_metrics", *trained * 2, "select"]
    assert all(charge.output for charge in charges())
    assert (fresh.parent / "run/release/metrics.json").exists()
    assert json.loads((fresh.parent / "sweep/release/privacy.json").read_text())["num_candidates"] == 2


_WATCHED_JOB = """
import atexit, weakref, torch
from torch import distributed
from mixmin.config.sections import Compute
from mixmin.training.ranks import Ranks

used = []
def watch(name, collective):
    def watched(*arguments, group=None):
        used.append(weakref.ref(group or distributed.group.WORLD))
        collective(*arguments, group=group)
    setattr(distributed, name, watched)
for name in ("all_reduce", "all_gather_object"):
    watch(name, getattr(distributed, name))
atexit.register(lambda: print(f"[{sum(group() is not None for group in used)} of {len(used)} alive]"))

ranks = Ranks.join(Compute(device="cpu"))
torch.optim.SGD([torch.zeros(1, requires_grad=True)])
assert ranks.sum(torch.ones(1)) == 2 and ranks.gather(ranks.rank) == [0, 1]
"""


def test_no_group_that_was_used_outlives_the_job(tmp_path):
    """Its threads would now and then abort the process as Python shuts down."""
    (tmp_path / "job.py").write_text(_WATCHED_JOB)
    assert torchrun(tmp_path / "job.py").count("[0 of 3 alive]") == 2


_UNLIKE_JOB = """
import os
from mixmin.config.sections import Compute
from mixmin.errors import PrivacyRefusal
from mixmin.training.ranks import Ranks

try:
    Ranks.join(Compute(device="cpu", precision=["fp32", "bf16"][int(os.environ["RANK"])]))
except PrivacyRefusal as refusal:
    print(refusal)
"""


def test_ranks_that_compute_differently_all_refuse(tmp_path):
    (tmp_path / "job.py").write_text(_UNLIKE_JOB)
    assert torchrun(tmp_path / "job.py").count("on cpu in fp32 and rank 1 on cpu in bf16") == 2

"""Passes of their own are never silent, and never the answer to a lack of memory."""

import numpy as np
import pytest
import torch

from mixmin.privacy.clipping import Clipper, clipped_gradient_sum
from tests.privacy.clipping import reference
from tests.privacy.clipping.oddities import FAST, SLOW, UNITS, build, loss

OUT_OF_MEMORY = {
    "cuda": torch.OutOfMemoryError("CUDA ran short"),
    "cublas": RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    "numpy": MemoryError(),
}


@pytest.mark.parametrize("kind", [*OUT_OF_MEMORY, "cpu"])
def test_running_out_of_memory_is_raised_though_single_units_would_fit(kind):
    def fail(*_):
        if passes[-1] > 1 and kind == "cpu":
            torch.empty(2**58)
        if passes[-1] > 1:
            raise OUT_OF_MEMORY[kind]

    model, batch = build(FAST["called_twice"])
    model.register_forward_hook(fail)
    clipper = Clipper(model, loss, clip_norm=1, physical_batch_size=8)
    with reference.forward_passes(model) as passes, pytest.raises((RuntimeError, MemoryError)):
        clipper.sum(np.arange(len(UNITS)), reference.loader(batch))
    assert passes == [len(UNITS)]


def warnings_of_two_steps(caplog, model, batch):
    for _ in range(2):
        clipped_gradient_sum(model, loss, batch, units=UNITS, clip_norm=1)
    return caplog.messages


@pytest.mark.parametrize(
    ("oddity", "cause"),
    [
        (SLOW["parameter_hook"], "have hooks (first.weight)"),
        (SLOW["sorted_by_python"], "calling .item()"),
        (SLOW["own_function"], "autograd.Function"),
    ],
)
def test_a_fallback_is_logged_once_with_its_cause(caplog, oddity, cause):
    (message,) = warnings_of_two_steps(caplog, *build(oddity))
    assert cause in message


def test_one_pass_logs_nothing_until_a_unit_is_left_out(caplog):
    model, batch = build(FAST["called_twice"])
    assert warnings_of_two_steps(caplog, model, batch) == []
    batch["x"][1] = torch.nan
    (message,) = warnings_of_two_steps(caplog, model, batch)
    assert "not finite" in message


def test_a_rehearsal_fills_a_physical_batch():
    model, batch = build(FAST["called_twice"])
    clipper = Clipper(model, loss, clip_norm=1, physical_batch_size=20)
    with reference.forward_passes(model) as passes:
        clipper.dry_run(batch)
        assert passes.pop() == 20
        passes.clear()
        clipper.sum(np.array(UNITS), reference.loader(batch))
    assert passes == [len(UNITS)]

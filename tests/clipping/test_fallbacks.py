"""Passes of their own are never silent, and never the answer to a lack of memory."""

import numpy as np
import pytest
import torch

from mixmin.privacy.clipping import Clipper, clipped_gradient_sum
from tests.clipping import reference
from tests.clipping.oddities import FAST, MIXING, SLOW, UNITS, build, loss

OUT_OF_MEMORY = {
    "cuda": torch.OutOfMemoryError("CUDA ran short"),
    "cublas": RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    "numpy": MemoryError(),
}


@pytest.mark.parametrize("kind", [*OUT_OF_MEMORY, "cpu"])
@pytest.mark.parametrize("fitting", [1, 4])
def test_running_out_of_memory_is_raised_though_single_units_would_fit(kind, fitting):
    def function(m, x):
        if len(x) > fitting and kind == "cpu":
            torch.empty(2**58)
        if len(x) > fitting:
            raise OUT_OF_MEMORY[kind]
        return m.first(x)

    model, batch = build(function)
    with pytest.raises((RuntimeError, MemoryError)):
        clipped_gradient_sum(model, loss, batch, units=range(len(UNITS)), clip_norm=1)


def test_a_pass_that_runs_out_of_memory_after_the_probe_is_raised():
    model, batch = build(lambda m, x: (torch.empty(2**58 * int(len(x) > 4 and x.max() > 50)), m.first(x))[1])
    clipped_gradient_sum(model, loss, batch, units=UNITS, clip_norm=1)
    batch["x"][0] = 100
    with reference.forward_passes(model) as passes, pytest.raises(RuntimeError, match="allocate"):
        clipped_gradient_sum(model, loss, batch, units=UNITS, clip_norm=1)
    assert passes == [len(UNITS)]


def warnings_of_two_steps(caplog, model, batch):
    for _ in range(2):
        clipped_gradient_sum(model, loss, batch, units=UNITS, clip_norm=1)
    return caplog.messages


@pytest.mark.parametrize(
    ("oddity", "cause"),
    [
        (SLOW["einsum"], "no rule covers the way that some parameters are used (table)"),
        (SLOW["in_chunks"], "other calls on a whole batch"),
        (MIXING["detached_mean"][0], "depends on another's (layer (Centre))"),
    ],
)
def test_a_fallback_is_logged_once_with_its_cause(caplog, oddity, cause):
    (message,) = warnings_of_two_steps(caplog, *build(oddity))
    assert cause in message


def test_a_private_function_of_torch_that_has_gone_is_named(caplog, monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
    (message,) = warnings_of_two_steps(caplog, *build(FAST["called_twice"]))
    assert "_top_saved_tensors_default_hooks" in message


def test_one_pass_logs_nothing_until_a_unit_is_left_out(caplog):
    model, batch = build(FAST["called_twice"])
    assert warnings_of_two_steps(caplog, model, batch) == []
    batch["x"][1] = torch.nan
    (message,) = warnings_of_two_steps(caplog, model, batch)
    assert "not finite" in message


def test_a_rehearsal_fills_a_physical_batch_and_spares_the_first_step_its_probe():
    model, batch = build(FAST["called_twice"])
    clipper = Clipper(model, loss, clip_norm=1, physical_batch_size=20)
    with reference.forward_passes(model) as passes:
        clipper.rehearse(batch)
        assert passes.pop() == 20
        passes.clear()
        clipper.sum(np.array(UNITS), reference.loader(batch))
    assert passes == [len(UNITS)]

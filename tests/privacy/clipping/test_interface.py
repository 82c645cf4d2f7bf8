"""What callers may pass, and what they find afterwards."""

import copy
import gc
import warnings
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

from mixmin.privacy.clipping import Clipper, check_model, clipped_gradient_sum
from mixmin.privacy.clipping.precision import full_precision
from mixmin.privacy.errors import PrivacyRefusal
from tests.privacy.clipping import reference
from tests.privacy.clipping.families import UNITS, image_loss, images


@pytest.fixture
def case():
    torch.manual_seed(0)
    return images(nn.Sequential(nn.Linear(5, 40), nn.Tanh(), nn.Linear(40, 3)), (5,))


def as_names(ids):
    return [f"patient {one}" for one in ids]


@pytest.mark.parametrize(
    "as_units", [list, np.array, torch.tensor, lambda ids: np.array(ids, np.int8), as_names]
)
def test_unit_ids_are_any_integers_or_strings_in_any_order(case, as_units):
    model, loss, batch = case
    clip_norm, expected = reference.median_clipped_sum(*case, UNITS)
    for seed in range(3):
        order = np.random.default_rng(seed).permutation(len(UNITS))
        units = as_units([UNITS[record] for record in order])
        actual = clipped_gradient_sum(
            model, loss, reference.loader(batch)(order), units=units, clip_norm=clip_norm
        )
        assert reference.relative_error(reference.flatten(actual), expected) < 1e-5


@pytest.mark.parametrize("physical_batch_size", [1, 7, 64, 300])
def test_many_uneven_units(physical_batch_size):
    torch.manual_seed(0)
    model, batch = nn.Linear(32, 3), {"x": torch.randn(300, 32), "y": torch.randint(3, (300,))}
    units = np.random.default_rng(0).geometric(0.05, 300)
    clip_norm, expected = reference.median_clipped_sum(model, image_loss, batch, units)
    reads = []

    def load(positions):
        reads.append(positions)
        return reference.loader(batch)(positions)

    clipper = Clipper(model, image_loss, clip_norm=clip_norm, physical_batch_size=physical_batch_size)
    assert reference.relative_error(clipper.sum(units, load), expected) < 1e-5
    assert max(map(len, reads)) <= physical_batch_size
    assert sorted(np.concatenate(reads)) == list(range(300))


def test_no_more_than_a_few_physical_batches_are_alive(case):
    model, loss, batch = case
    loaded, alive = [], []

    def load(positions):
        records = reference.loader(batch)(positions % len(UNITS))
        loaded.append(weakref.ref(records["x"]))
        alive.append(sum(record() is not None for record in loaded))
        return records

    Clipper(model, loss, clip_norm=1, physical_batch_size=4).sum(np.arange(200), load)
    assert len(alive) == 50
    assert max(alive) <= 3


def test_an_empty_batch_gives_zeros_without_running_the_model(case):
    model, loss, batch = case
    with reference.forward_passes(model) as passes:
        total = clipped_gradient_sum(model, loss, reference.loader(batch)(slice(0)), units=[], clip_norm=1)
    assert passes == []
    torch.testing.assert_close(total, {name: 0 * value for name, value in model.named_parameters()})


def test_an_infinite_clip_norm_gives_the_plain_sum(case):
    model, loss, batch = case
    clipper = Clipper(model, loss, clip_norm=np.inf, physical_batch_size=4)
    expected = reference.unit_gradients(*case, UNITS).sum(0)
    assert reference.relative_error(clipper.sum(np.array(UNITS), reference.loader(batch)), expected) < 1e-5


def test_nothing_is_left_changed(case):
    model, loss, batch = case
    model[0].weight.grad = torch.ones(40, 5)
    before, random_state = copy.deepcopy((model.state_dict(), batch)), torch.get_rng_state()
    check_model(model, loss, batch)
    total = clipped_gradient_sum(model, loss, batch, units=UNITS, clip_norm=1)
    torch.testing.assert_close((model.state_dict(), batch), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (model[0].weight.grad == 1).all()
    assert all(parameter.grad is None for parameter in list(model.parameters())[1:])
    assert not any(layer._forward_hooks for layer in model.modules())
    assert not any(gradient.requires_grad for gradient in total.values())


def test_reduced_precision_products_are_off_for_sums_and_on_again_afterwards(case, monkeypatch):
    backend, product, seen = torch.backends.mkldnn.matmul, torch.Tensor.addmm_, set()
    monkeypatch.setattr(
        torch.Tensor, "addmm_", lambda *args: (seen.add(backend.fp32_precision), product(*args))[1]
    )
    before, backend.fp32_precision = backend.fp32_precision, "bf16"
    try:
        clipped_gradient_sum(*case, units=UNITS, clip_norm=1)
        assert (seen, backend.fp32_precision) == ({"ieee"}, "bf16")
    finally:
        backend.fp32_precision = before


def test_a_model_is_not_kept_alive():
    model, loss, batch = images(nn.Linear(5, 3), (5,))
    clipped_gradient_sum(
        model, lambda _, records, own=model: loss(own, records), batch, units=UNITS, clip_norm=1
    )
    weight = weakref.ref(model.weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.autograd.detect_anomaly])
@pytest.mark.filterwarnings("ignore:Error detected in", "ignore:Anomaly Detection")
def test_the_callers_autograd_mode_does_not_matter(case, context):
    clip_norm, expected = reference.median_clipped_sum(*case, UNITS)
    with context():
        actual = clipped_gradient_sum(*case, units=UNITS, clip_norm=clip_norm)
    assert reference.relative_error(reference.flatten(actual), expected) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, "autocast"], ids=str)
def test_other_precisions(case, dtype):
    model, loss, batch = case
    clip_norm, expected = reference.median_clipped_sum(*case, UNITS)
    if dtype != "autocast":
        model.to(dtype)
        batch["x"] = batch["x"].to(dtype)
    with torch.autocast("cpu") if dtype == "autocast" else nullcontext():
        assert check_model(model, loss, batch).obstacle is None
        actual = clipped_gradient_sum(model, loss, batch, units=UNITS, clip_norm=clip_norm)
    assert actual["0.weight"].dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    assert reference.relative_error(reference.flatten(actual), expected) < (
        1e-6 if dtype == torch.float64 else 0.03
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *[({"clip_norm": value}, "clip_norm") for value in (0, -1, np.nan, np.inf, "1", None)],
        ({"units": UNITS[1:]}, "it has 7, the batch 8"),
        ({"units": np.array(UNITS, float)}, "one integer or string a record"),
        ({"units": [UNITS]}, "one integer or string a record"),
        ({"units": [*"abcdefg", None]}, r"units\[7\] is a NoneType"),
        ({"batch": {}}, "at least one tensor"),
        ({"batch": {"x": [1.0] * 8}}, r"batch\['x'\] must be a tensor"),
        ({"batch": {"x": torch.ones(8, 5), "y": torch.ones(7)}}, "same number of records"),
        ({"loss": lambda model, batch: image_loss(model, batch).mean()}, "one value a record"),
        ({"model": nn.Linear(5, 3).requires_grad_(False)}, "no parameter"),
        ({"model": nn.Linear(5, 3, dtype=torch.complex64)}, "weight is complex"),
    ],
)
def test_bad_input_is_named(case, change, message):
    arguments = dict(zip(["model", "loss", "batch"], case, strict=True), units=UNITS, clip_norm=1)
    with pytest.raises(ValueError, match=message):
        clipped_gradient_sum(**arguments | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"physical_batch_size": 0}, "physical_batch_size"),
        ({"head": ["fc.weight"]}, r"not trained: fc\.weight"),
        ({"head_share": 0.5}, "needs the names"),
        ({"head": ["2.bias"], "head_share": 1}, "below 1"),
    ],
)
def test_bad_settings_are_named(case, change, message):
    with pytest.raises(ValueError, match=message):
        Clipper(*case[:2], **{"clip_norm": 1, "physical_batch_size": 4} | change)


def test_an_error_of_the_model_reaches_the_caller(case):
    model, loss, batch = case
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        clipped_gradient_sum(model, loss, batch | {"x": torch.ones(8, 4)}, units=UNITS, clip_norm=1)


def test_batchnorm_that_is_shown_one_record_gets_our_message():
    model, loss, batch = images(nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)), (5,))
    with pytest.raises(PrivacyRefusal, match=r"1 \(BatchNorm1d\).*model\.eval\(\)"):
        clipped_gradient_sum(model, loss, batch, units=range(8), clip_norm=1)


@pytest.mark.parametrize("physical_batch_size", [200, 8192])
def test_one_of_very_many_units_moves_the_sum_by_the_clip_norm(physical_batch_size):
    count = 500 * physical_batch_size // 2
    x = torch.rand(count + 1, 1, generator=torch.Generator().manual_seed(0)) + 0.5
    clipper = Clipper(
        nn.Linear(1, 1), lambda m, b: m(b["x"])[:, 0], clip_norm=0.3, physical_batch_size=physical_batch_size
    )
    whole, without = (clipper.sum(np.arange(len(own)), reference.loader({"x": own})) for own in (x, x[1:]))
    assert float((whole - without).norm()) == pytest.approx(0.3, rel=2e-3)


def test_tf32_is_off_for_all_of_cudnn_and_its_own_flags_still_work():
    cudnn = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cudnn.allow_tf32
    with warnings.catch_warnings(action="ignore"), full_precision(torch.device("cuda")):
        assert "tf32" not in (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
        with cudnn.flags(enabled=False):
            pass
    assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cudnn.allow_tf32) == before


def test_a_unit_may_not_come_in_two_parts(case):
    model, loss, batch = case
    parts = [(np.array(units), reference.loader(batch)) for units in ([0, 1], [1, 2])]
    with pytest.raises(ValueError, match="clipped twice"):
        Clipper(model, loss, clip_norm=1, physical_batch_size=4).sum_parts(parts)

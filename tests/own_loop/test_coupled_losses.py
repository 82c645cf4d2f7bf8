"""Whatever a loss does with its batch, it is refused, or no unit moves the sum by more than the clip norm."""

import contextlib
import random

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import mixmin
from mixmin import PrivacyRefusal
from mixmin.privacy.clipping import Clipper, each_record
from tests.clipping import reference
from tests.own_loop.small import dpsgd, flat_gradient, ledger

RARE, COUNT, CLIP_NORM = 7, 40, 0.01


class Spreads(torch.autograd.Function):
    forward = staticmethod(lambda ctx, h, rare: (ctx.save_for_backward(rare), h.clone())[1])
    backward = staticmethod(lambda ctx, slope: (slope * (1 - 2 * ctx.saved_tensors[0].any()), None))


def hooked(h, rare):
    if h.requires_grad:
        h = h * 1
        h.register_hook(lambda slope: slope * (1 - 2 * rare.any()))
    return h


def caught(h, rare):
    try:
        torch.linalg.cholesky((1.0 - 2 * rare)[:, None, None])
    except RuntimeError:
        return -h
    return h


ALONE = [
    lambda h, rare: h.tanh(),
    lambda h, rare: h.softmax(1) * 3,
    lambda h, rare: h.cumsum(1),
    lambda h, rare: h.sort(1).values,
    lambda h, rare: torch.where(rare[:, None], -h, h),
    lambda h, rare: (h[:, :, None] * h[:, None]).mean(2),
    lambda h, rare: functional.layer_norm(h, [4]),
]
# Each of these changes nothing unless the rare value is in the batch.
COUPLING = [
    lambda h, rare: h * (1 - 2 * rare.any()),
    lambda h, rare: -h if rare.any() else h,
    lambda h, rare: h * (1 - 2 * max(rare.tolist())),
    lambda h, rare: h * (1 - 2 * float(rare.numpy().any())),
    lambda h, rare: -h if "True" in repr(rare) else h,
    lambda h, rare: h - 9 * (h * rare[:, None]).sum(0),
    lambda h, rare: h * (1 - 2 * (rare.cumsum(0) + rare.flip(0).cumsum(0).flip(0)).clamp(max=1))[:, None],
    lambda h, rare: h + 9 * (rare[None] & ~rare[:, None]).float() @ h,
    lambda h, rare: h * (1 - 2 * len(h[rare])),
    lambda h, rare: h * (1 - 2 * torch.bincount(rare.long(), minlength=2)[1].sign()),
    lambda h, rare: h[rare.long().argsort(stable=True, descending=True)],
    lambda h, rare: h * (1 - 2 * (rare.roll(1) | rare.flip(0)))[:, None],
    lambda h, rare: h * (1 - 2 * rare[0]),
    lambda h, rare: torch.where(rare.any(), torch.randn_like(h), h),
    lambda h, rare: h * (random.random() - 0.5) if rare.any() else h,
    Spreads.apply,
    hooked,
    caught,
    lambda h, rare: -h if len(h) > 24 else h,
    lambda h, rare: h * (1 - 2 * (torch.arange(len(h)) > 20))[:, None],
]


def problem(seed):
    """The first unit has the rare value, and the model's last layer comes after all operations."""
    rng = np.random.default_rng(seed)
    steps = [ALONE[at] for at in rng.integers(len(ALONE), size=2)]
    if seed < 2 * len(COUPLING):
        steps.insert(rng.integers(3), COUPLING[seed % len(COUPLING)])
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    units = np.r_[0, 1 + np.sort(rng.integers(rng.choice([20, 400]), size=COUNT - 1))]
    data = {"x": torch.randn(COUNT, 4), "code": torch.tensor([RARE, *rng.integers(3, size=COUNT - 1)])}

    def loss(model, batch):
        hidden = model[0](batch["x"])
        for step in steps:
            hidden = step(hidden, batch["code"] == RARE)
        return model[1](hidden)[:, 0] + model[1](hidden)[:, 0].sin() / 2

    return model, loss, data, units


def by_function(model, loss, data, units, _):
    return reference.flatten(mixmin.clipped_gradient_sum(model, loss, data, units=units, clip_norm=CLIP_NORM))


def unchecked(model, loss, data, units, _):
    """The guarantee must hold although no check has been made."""
    return Clipper(model, loss, clip_norm=CLIP_NORM, physical_batch_size=32).sum(
        units, reference.loader(data)
    )


def by_loop(model, loss, data, units, _):
    list(dpsgd(model, data, loss, units=units, steps=1, clip_norm=CLIP_NORM, num_units=30))
    return 30 * flat_gradient(model)


def by_trainer(model, loss, data, units, folder):
    class Keep(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            found.append(30 * flat_gradient(model))

    settings = {"max_steps": 1, "learning_rate": 0, "max_grad_norm": CLIP_NORM, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=32, remove_unused_columns=False, use_cpu=True, **settings
    )
    found, rows = [], [{name: value[row] for name, value in data.items()} for row in range(len(units))]
    budget = {"epsilon": 1, "delta": 1e-5, "sample_rate": 1, "num_units": 30, "name": "ward"}
    mixmin.PrivateTrainer(
        model, arguments, train_dataset=rows, loss=loss, units=units, callbacks=[Keep], **budget
    ).train()
    return found[0]


@pytest.mark.parametrize("face", [by_function, unchecked, by_loop, by_trainer])
@pytest.mark.parametrize("seed", range(2 * len(COUPLING) + 4))
def test_a_random_loss_is_refused_or_bounded(no_noise, tmp_path, face, seed):
    model, loss, data, units = problem(seed)
    may_refuse = face is not unchecked and seed < 2 * len(COUPLING)
    with contextlib.suppress(PrivacyRefusal) if may_refuse else contextlib.nullcontext():
        without = face(model, loss, reference.loader(data)(slice(1, None)), units[1:], tmp_path)
        assert without.norm() > CLIP_NORM
        assert (face(model, loss, data, units, tmp_path) - without).norm() <= CLIP_NORM * 1.001


@pytest.mark.parametrize("seed", range(len(COUPLING)))
def test_a_pass_without_gradients_gives_each_record_what_it_gets_alone(seed):
    model, loss, data, _ = problem(seed)
    without = each_record(model, lambda batch: loss(model, batch), reference.loader(data)(slice(1, None)))
    torch.testing.assert_close(each_record(model, lambda batch: loss(model, batch), data)[1:], without)


def risk(model, batch):
    return model(batch["x"])[:, 0]


def by_events(model, batch):
    scores, losses = risk(model, batch), torch.zeros(len(batch["x"]))
    for row in batch["event"].nonzero().flatten().tolist():
        losses[row] = scores[batch["time"] >= batch["time"][row]].logsumexp(0) - scores[row]
    return losses + 0 * scores


def contrastive(model, batch):
    first, second = model(batch["x"]), model(batch["x"].cos())
    return functional.cross_entropy(first @ second.T, torch.arange(len(first)), reduction="none")


def pairwise(model, batch):
    scores = risk(model, batch)
    return (
        functional.softplus(scores[None] - scores[:, None]) * (batch["event"][:, None] > batch["event"])
    ).sum(1)


ANOTHER_ALONE = {
    "sorted Cox": lambda m, b: (risk(m, b).logcumsumexp(0) - risk(m, b)) * b["event"],
    "Cox by a mask": lambda m, b: torch.where(
        b["event"] > 0, (risk(m, b).exp() * (b["time"] >= b["time"][:, None])).sum(1).log() - risk(m, b), 0
    ),
    "Cox by a loop": by_events,
    "contrastive": contrastive,
    "pairwise": pairwise,
    "class weights": lambda m, b: risk(m, b) / torch.bincount(b["event"].long())[b["event"].long()],
    "a weight on the host": lambda m, b: risk(m, b) * (1 + b["event"] / (float(b["event"].mean()) + 0.1)),
}


def no_events():
    torch.manual_seed(0)
    return nn.Linear(4, 2), {
        "x": torch.randn(COUNT, 4),
        "time": torch.rand(COUNT),
        "event": torch.zeros(COUNT),
    }


@pytest.mark.parametrize("face", [by_function, by_loop])
@pytest.mark.parametrize("name", ANOTHER_ALONE)
def test_a_loss_that_is_another_on_one_record_is_refused_although_no_record_shows_it(face, name):
    model, data = no_events()
    with pytest.raises(PrivacyRefusal, match=r"depend on another's.*hazards"):
        face(model, ANOTHER_ALONE[name], data, np.arange(COUNT), None)
    assert not ledger().path.exists()


@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(()), random.random, lambda: torch.rand(1, generator=torch.Generator())]
)
def test_a_draw_is_refused_although_it_changes_nothing_here(draw):
    model, data = no_events()
    with pytest.raises(PrivacyRefusal, match="draws random numbers"):
        by_loop(model, lambda m, b: risk(m, b) + b["event"] * draw(), data, np.arange(COUNT), None)


def test_so_is_a_memory_of_earlier_batches():
    (model, data), bank = no_events(), [torch.zeros(())]

    def loss(model, batch):
        bank.append((batch["x"] > 100).sum())
        return risk(model, batch) * (1 + bank[-2])

    with pytest.raises(PrivacyRefusal, match="remember nothing"):
        by_loop(model, loss, data, np.arange(COUNT), None)

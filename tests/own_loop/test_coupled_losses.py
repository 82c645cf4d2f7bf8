"""Whatever a loss does with its batch, it is refused, or no unit moves the sum by more than the clip norm."""

import contextlib
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import mixmin
from mixmin import PrivacyRefusal
from mixmin.privacy.clipping import Clipper, each_record
from tests.own_loop.small import dpsgd, flat_gradient, ledger
from tests.privacy.clipping import reference

pytestmark = pytest.mark.slow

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


def validated(h, rare):
    try:
        return h + torch.distributions.Normal(0, 1.0 - 2 * rare).scale[:, None]
    except ValueError:
        return -h


def tracked(h, rare):
    mean = torch.zeros(1)
    functional.instance_norm(rare[:, None, None].expand(-1, 1, 2).float(), mean, torch.ones(1), momentum=1)
    return h * (1 - 99 * mean)


def looked_up(h, rare):
    """The rare record's id is past its own table's end."""
    try:
        return torch.cat(
            [functional.embedding(one[None] * 3, row[None]) for row, one in zip(h, rare, strict=True)]
        ) * (1 - 99 * rare[:, None])
    except IndexError:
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
    validated,
    tracked,
    looked_up,
    lambda h, rare: -h if "True" in f"{rare}" else h,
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


@pytest.mark.parametrize(
    "use",
    [
        lambda table, ids: functional.embedding(ids, table, padding_idx=0),
        lambda table, ids: table.index_fill(0, ids - 1, 9.0),
    ],
)
def test_indices_into_a_records_own_tensor_stay_in_it(use):
    torch.manual_seed(0)
    model, data = nn.Linear(4, 6), {"x": torch.randn(9, 4), "ids": torch.randint(3, (9, 2))}

    def loss(model, batch):
        tables = model(batch["x"]).view(-1, 3, 2)
        return torch.stack([use(*record).sin().sum() for record in zip(tables, batch["ids"], strict=True)])

    alone = [
        unchecked(model, loss, reference.loader(data)(slice(at, at + 1)), np.zeros(1), None)
        for at in range(9)
    ]
    torch.testing.assert_close(unchecked(model, loss, data, np.arange(9), None), sum(alone))


def test_a_caught_error_does_not_change_how_others_are_rounded():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    data = {"x": torch.randn(1, 4).repeat(32, 1), "rare": torch.arange(32) == 31}

    def loss(model, batch):
        return caught(model(batch["x"]), batch["rare"]).float().square().sum(1)

    clipper = Clipper(model, loss, clip_norm=CLIP_NORM, physical_batch_size=32, autocast=True)
    without, total = (clipper.sum(np.arange(count), reference.loader(data)) for count in (31, 32))
    assert (total - without).norm() <= CLIP_NORM * 1.001


def test_what_a_layer_keeps_in_arrays_sets_and_helpers_is_put_back():
    class Keeping(nn.Linear):
        def forward(self, x):
            self.array += 1
            self.pair[0].add(float(x.sum()))
            self.helper.count += 1
            return super().forward(x)

    model = Keeping(4, 1)
    model.array, model.pair, model.helper = np.zeros(1), (set(), 0), SimpleNamespace(count=0)
    unchecked(model, lambda m, b: m(b["x"])[:, 0], {"x": torch.ones(3, 4)}, np.arange(3), None)
    assert (model.array[0], model.pair[0], model.helper.count) == (0, set(), 0)


@pytest.mark.parametrize(
    "total",
    [
        lambda out, y: functional.cross_entropy(out, y, torch.tensor([1.0, 9])),
        lambda out, y: functional.cross_entropy(out @ out.cos().T, torch.arange(len(y))),
        lambda out, y: 1 - (out[:, 0].sigmoid() * y).sum() / (out[:, 0].sigmoid() + y).sum(),
    ],
)
def test_a_models_own_loss_that_needs_its_batch_is_refused(tmp_path, total):
    class Own(nn.Linear):
        def forward(self, x, labels):
            return {"loss": total(super().forward(x), labels)}

    data = {"x": torch.randn(30, 4), "labels": torch.zeros(30, dtype=torch.long)}
    with pytest.raises(PrivacyRefusal, match="not the mean"):
        by_trainer(Own(4, 2), None, data, np.arange(30), tmp_path)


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

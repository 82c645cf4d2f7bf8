"""The games against `DPSGD` and `PrivateTrainer`, which are used only as their callers use them.

Each canary is a unit of three records, whose gradient is far too long and points along a parameter of its
own. It pushes one way and the other in turn, so that noise which repeats cancels in its score.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import fields
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import mixmin
from audit.claim import Claim
from audit.evidence import Finding, OneRun
from audit.options import Options
from audit.verdict import judge
from mixmin.errors import InputError
from mixmin.privacy.mechanism import GaussianMechanism

_RECORDS, _PUSH, _BATCH_SIZE, _FEWEST = 3, 200.0, 4096, 100
# So small that the canaries' gradients stay as they are at the start.
_LEARNING_RATE = 1e-6

Settings = dict[str, Any]
Statement = dict[str, Any]


class _Canaries(nn.Module):
    """A classifier of two classes with one parameter a canary, and what the attacker has seen of each."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.slots = nn.Embedding.from_pretrained(torch.zeros(count, 1), freeze=False)
        self.sign, self.scores = 1.0, np.zeros(count)

    def forward(self, slot: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
        logits = nn.functional.pad(self.sign * _PUSH * self.slots(slot), (1, 0))
        return {"logits": logits} | (
            {} if labels is None else {"loss": nn.functional.cross_entropy(logits, labels)}
        )

    def observe(self, gradient: Tensor) -> None:
        self.scores += self.sign * gradient.detach().double().numpy()[:, 0]
        self.sign = -self.sign


def play(game: str, budget: Settings, options: Options, seed: int | None = None) -> dict[str, Any]:
    """`budget` holds `epsilon`, `delta`, `steps` and `sample_rate`. The claim is read off `statement()`."""
    count = options.gradient_canaries
    if budget["epsilon"] == math.inf or count < _FEWEST:
        raise InputError(f"an audit needs a finite --epsilon, and at least {_FEWEST} --gradient-canaries")
    included = np.random.default_rng(seed).random(count) < 0.5
    slots = np.flatnonzero(included).repeat(_RECORDS)

    def run(epsilon: float) -> tuple[OneRun, Statement]:
        model = _Canaries(count)
        with TemporaryDirectory() as scratch:
            own = {"epsilon": epsilon, "name": "audit", "ledger": Path(scratch, "ledger.sqlite")}
            ids = {"units": [f"canary {slot}" for slot in slots], "num_units": count // 2}
            statement = _FACES[game](model, slots.tolist(), budget | own | ids)
        return OneRun(model.scores, included), statement

    (evidence, stated), (control, _) = run(budget["epsilon"]), run(math.inf)
    mechanisms = [
        GaussianMechanism(*(one[field.name] for field in fields(GaussianMechanism)))
        for one in stated["mechanisms"]
    ]
    claim = Claim(stated["epsilon"], stated["delta"], [mechanisms])
    findings = [Finding("gradient", "each step", evidence, control)]
    return {"format": 1, "game": game, "data": "made up"} | judge(findings, claim, options.confidence)


def _in_a_loop(model: _Canaries, slots: list[int], settings: Settings) -> Statement:
    """The attacker reads `.grad`. Half way the loop is left, and a new one takes all that it is given."""

    def loss(module: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        losses: Tensor = -module(batch["slot"])["logits"].log_softmax(1)[:, 0]
        return losses

    data = {"slot": torch.tensor(slots)}
    for most in (settings["steps"] // 2, None):
        training = mixmin.DPSGD(model, loss, data, physical_batch_size=_BATCH_SIZE, **settings)
        for _ in islice(training, most):
            assert model.slots.weight.grad is not None
            model.observe(model.slots.weight.grad)
    return training.statement()


def _in_a_trainer(model: _Canaries, slots: list[int], settings: Settings) -> Statement:
    """The attacker reads the weights after each step. The loss and the collator are the Trainer's own."""
    from transformers import PrinterCallback, TrainerCallback, TrainingArguments

    class Attacker(TrainerCallback):  # type: ignore[misc]
        before = torch.zeros(())

        def on_step_end(self, *_: object, **__: object) -> None:
            model.observe(self.before - model.slots.weight)
            self.before = model.slots.weight.detach().clone()

    args = TrainingArguments(
        settings["ledger"].parent,
        max_steps=settings.pop("steps"),
        per_device_train_batch_size=_BATCH_SIZE,
        optim="sgd",
        learning_rate=_LEARNING_RATE,
        lr_scheduler_type="constant",
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    records = [{"slot": slot, "labels": 0} for slot in slots]
    trainer = mixmin.PrivateTrainer(model, args, train_dataset=records, callbacks=[Attacker()], **settings)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return trainer.statement()


_FACES: dict[str, Callable[[_Canaries, list[int], Settings], Statement]] = {
    "loop": _in_a_loop,
    "trainer": _in_a_trainer,
}

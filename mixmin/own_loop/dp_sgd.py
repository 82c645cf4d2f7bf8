"""DP-SGD in the caller's own training loop."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import ValidationError
from torch import nn

from mixmin.errors import InputError, PrivacyRefusal
from mixmin.own_loop.checks import (
    Buffers,
    first_that_fits,
    only_noisy_updates,
    require_no_gradient_hooks,
    require_trainable,
)
from mixmin.own_loop.collated import AnyLoss
from mixmin.own_loop.data import Collate, readings_of
from mixmin.own_loop.length import rate_of, steps_of
from mixmin.privacy.accounting import epsilon_spent
from mixmin.privacy.clipping import Batch, Clipper
from mixmin.privacy.dp_sgd import UnitExamples, noisy_gradients
from mixmin.privacy.ledger import UNNAMED_UNIT
from mixmin.privacy.plan import FINETUNE
from mixmin.progress import Status, track
from mixmin.runs.in_memory import digests_of
from mixmin.runs.loop_account import LoopAccount, LoopData, LoopSettings
from mixmin.storage import digest
from mixmin.training.loop import set_gradients, trained_parameters
from mixmin.training.memory import dry_run, naming
from mixmin.training.ranks import Ranks
from mixmin.training.steps import spending

# A schedule that warms up may leave the weights as they are for a step or two.
_STEPS_TO_MOVE = 3


class DPSGD:
    """Iterate over it once. Each step leaves a noisy mean gradient in `.grad`, and yields its number.

        training = mixmin.DPSGD(model, loss, data, units=patient_ids, epsilon=1, delta=1e-5,
                                steps=200, sample_rate=0.1, num_units=2000, name="admissions")
        for _ in training:
            optimizer.step()

    Guarantee: all the gradients together, and whatever is computed from them alone, are (ε, δ)-DP for adding
    or removing all records of one unit. The ledger is charged before the first step, and counts each step
    before `.grad` is set. A new `DPSGD` with the settings and the weights of an unfinished one takes the
    steps that are left.

    Args:
        model: it is neither wrapped nor changed. It stays in its mode, with dropout off.
        loss: `loss(model, batch)` gives one loss a record, which must not depend on other records. It
            sees private data, so it must keep nothing from one call to the next.
        data: a dict of tensors with the records first, a torch `Dataset` or a `datasets.Dataset`. Item i
            must read no record but i.
        epsilon: `math.inf` trains without clipping or noise, as a baseline.
        steps: how many are taken. Or give `epochs`, in each of which a unit takes part once on average.
        sample_rate: the chance that a unit takes part in a step. Or give `batch_size`, the expected number of
            units in a step, with `num_units`.
        name: how the ledger knows this data set, as `private.name` in a config.
        units: an integer or a string a record, or the name of their column. With None a record is a unit,
            as it is if this is left out and no column is named for a person.
        num_units: a rough, public count of the units. Left out, a little of the budget goes to a noisy one.
        clip_norm: the limit on the gradient of a unit's mean loss.
        ledger: its file. Left out, $MIXMIN_LEDGER or a file in your state folder.
        lifetime_epsilon: refuse to take the data set's total past this. The ledger remembers it.
        max_records_per_unit: a larger unit gives this many records to a step, drawn anew each time.
        physical_batch_size: how many records are computed at once. It changes speed and memory only.
        precision: of the forward pass, `fp32` or `bf16`. `auto` is `bf16` inside `torch.autocast`.
        collate_fn: it is given one unit's records at a time. Units of equal shapes are computed together.
        num_workers: processes that read a `Dataset`.
        rerun: take all steps under a new charge, even if there is an unfinished loop to go on with.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: AnyLoss,
        data: Any,
        *,
        epsilon: float,
        delta: float,
        name: str,
        steps: int | None = None,
        epochs: float | None = None,
        sample_rate: float | None = None,
        batch_size: int | None = None,
        units: Any = ...,
        num_units: int | None = None,
        clip_norm: float = 1.0,
        ledger: str | os.PathLike[str] | None = None,
        lifetime_epsilon: float | None = None,
        max_records_per_unit: int | None = None,
        physical_batch_size: int = 256,
        precision: Literal["auto", "fp32", "bf16"] = "auto",
        collate_fn: Collate | None = None,
        num_workers: int = 0,
        rerun: bool = False,
    ) -> None:
        sample_rate = rate_of(sample_rate, batch_size, num_units)
        try:
            self._settings = settings = LoopSettings(
                epsilon=epsilon,
                delta=delta,
                steps=steps_of(steps, epochs, sample_rate),
                sample_rate=sample_rate,
                name=name,
                unit=units
                if isinstance(units, str)
                else None
                if units is None or units is ...
                else UNNAMED_UNIT,
                num_units=num_units,
                clip_norm=clip_norm,
                ledger=None if ledger is None else Path(ledger),
                lifetime_epsilon=lifetime_epsilon,
                max_records_per_unit=max_records_per_unit,
                physical_batch_size=physical_batch_size,
                precision=precision,
                num_workers=num_workers,
            )
        except ValidationError as error:
            faults = (f"{fault['loc'][0]}={fault['input']!r}: {fault['msg']}" for fault in error.errors())
            raise InputError("; ".join(faults)) from None
        require_trainable(model)
        size = settings.physical_batch_size
        readings = readings_of(
            data, loss, units, collate_fn=collate_fn, num_workers=settings.num_workers, batch_size=size
        )
        reading, records, check = first_that_fits(model, readings)
        self._model, self._parameters, self._examples = model, trained_parameters(model), reading.examples
        device = next(iter(self._parameters.values())).device
        autocast = torch.is_autocast_enabled(device.type) if precision == "auto" else precision == "bf16"
        self._clipper = Clipper(
            model,
            reading.loss,
            clip_norm=settings.clip_norm if settings.epsilon < math.inf else math.inf,
            physical_batch_size=size,
            autocast=autocast,
            half_precision=check.half_precision,
        )
        with naming("physical_batch_size", size):
            dry_run(
                model, self._clipper, records, min(1, 2 * settings.sample_rate) * len(self._examples.owners)
            )
        self._ranks = Ranks.on(device, autocast=autocast)
        self._buffers: Buffers | None = None
        self._require_ranks_alike()
        self._account = LoopAccount(
            settings, model, _described(self._examples, records), self._ranks, rerun=rerun
        )
        self._has_begun = False

    def __len__(self) -> int:
        """The number of steps that iterating gives: `steps`, less those of the loop that this one resumes."""
        return self._settings.steps - self._account.first_step

    def __iter__(self) -> Generator[int]:
        if self._has_begun:
            raise PrivacyRefusal(
                f"this DPSGD has been iterated over already, and its budget is for {self._settings.steps} "
                "steps in all, not for each epoch. Raise `steps` to train for longer. To go on after an "
                "interruption, make a new DPSGD with the same settings"
            )
        self._has_begun = True
        return self._steps()

    @property
    def steps_taken(self) -> int:
        """As the ledger counts them, with those of earlier processes."""
        return self._account.steps_taken

    def epsilon_spent(self) -> float:
        """An upper bound on the ε of the steps taken so far. It takes a moment to compute."""
        if not self.steps_taken:
            return 0.0
        *count, steps = (query.mechanism for query in self._account.queries)
        return epsilon_spent([*count, replace(steps, steps=self.steps_taken)], self._settings.delta)

    def statement(self) -> dict[str, Any]:
        """The guarantee, in the form of privacy.json. It covers all steps, also those not yet taken."""
        if self._buffers:
            self._buffers.require_unchanged("since the loop began")
        return self._account.statement().as_json()

    def _steps(self) -> Generator[int]:
        settings, account = self._settings, self._account
        # The key lives in this frame alone, which can be neither copied nor pickled.
        budget = account.pay()
        self._buffers = Buffers(self._model)
        gradients = noisy_gradients(
            budget,
            FINETUNE,
            self._examples,
            self._clipper,
            budget.expected_units(FINETUNE, len(self._examples.tags)),
            self._ranks,
            steps_taken=self._account.first_step,
            max_examples=settings.max_records_per_unit,
        )
        is_finalizing = sys.is_finalizing  # An unfinished loop may be closed when the modules have gone.
        try:
            yield from self._hand_out(gradients, spending(budget.mechanism(FINETUNE), settings.delta))
        finally:
            if not is_finalizing():
                account.note_weights()
                self._buffers.put_back()

    def _hand_out(self, gradients: Iterator[torch.Tensor], status: Status) -> Iterator[int]:
        parameters, steps = self._parameters.values(), range(self._account.first_step, self._settings.steps)
        for step in track(steps, "DP-SGD", status) if self._ranks.leads else steps:
            if list(map(id, trained_parameters(self._model).values())) != list(map(id, parameters)):
                raise InputError(
                    "other parameters require a gradient than when the model was checked; make a new DPSGD "
                    "with the same settings to go on with them"
                )
            require_no_gradient_hooks(self._model)
            self._model.zero_grad()  # A frozen parameter may still hold a gradient without noise.
            with naming("physical_batch_size", self._settings.physical_batch_size):
                set_gradients(parameters, self._account.counted(step, gradients.__next__))
            assert self._buffers is not None
            with only_noisy_updates(self._model, self._buffers):
                yield step
            was_cleared = all(parameter.grad is None for parameter in parameters)
            if step - steps.start == _STEPS_TO_MOVE and was_cleared and not self._account.has_moved():
                raise InputError(
                    "steps are being spent, and the weights stay put. Is zero_grad() before step()? Leave "
                    "it out, and make a new DPSGD with the same settings to take the steps that are left"
                )

    def _require_ranks_alike(self) -> None:
        if self._ranks.size > 1:
            own = {
                "settings": digest(self._settings.model_dump_json(exclude={"ledger"})),
                "units (give every rank all of the data)": digest(
                    self._examples.tags.tobytes(), self._examples.owners.tobytes()
                ),
                "weights (seed every rank alike)": digest(digests_of(self._model)),
            }
            others = self._ranks.gather(own)
            if differing := [name for name in own if any(other[name] != own[name] for other in others)]:
                raise InputError(f"the ranks differ in their {' and '.join(differing)}")


def _described(examples: UnitExamples, sample: Batch) -> LoopData:
    """Reading a whole Dataset could take hours, so the ledger knows it by all its ids and a few records."""
    values = [one.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes() for one in sample.values()]
    known_by = digest(examples.tags.tobytes(), examples.owners.tobytes(), *sorted(values))
    return LoopData(len(examples.tags), len(examples.owners), known_by)

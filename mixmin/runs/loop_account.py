"""The ledger's entry for a caller's own loop.

A stage is resumed by repeating its steps with the same noise, which is safe because its inputs are
fingerprinted. A caller's loop may do anything between steps, so it never repeats one: each process draws a
key that is stored nowhere, and goes on from the number of steps that the ledger has counted.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor, nn

from mixmin.config.section import Count, Epsilon, Fraction, Positive, Section, Text
from mixmin.errors import PrivacyRefusal, explained
from mixmin.privacy.budget import Budget
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.ledger import RECORD, STEPS_TAKEN, Charge, DataSet, Request, Total
from mixmin.privacy.plan import FINETUNE, Query, plan_run
from mixmin.privacy.statement import Statement
from mixmin.progress import log
from mixmin.runs.account import LOOP, has_what_ifs, origin_of, own_ids, require_charged
from mixmin.runs.fingerprint import PRIVATE_DATA
from mixmin.runs.folder import ledger_path, open_ledger
from mixmin.runs.in_memory import (
    Digests,
    changed,
    digests_of,
    from_json,
    lineage_of,
    note_trained,
    note_training,
    require_private,
    some_digests,
    to_json,
)
from mixmin.runs.lineage import Lineage, Origin, inherited_guarantees
from mixmin.runs.names import require_one_name, set_cap
from mixmin.runs.sizes import require_round, require_sizes
from mixmin.storage import digest
from mixmin.training.ranks import Ranks

_SETTINGS, _UNITS, _START = "settings", "expected_units", "start"


class LoopSettings(Section):
    epsilon: Annotated[Epsilon, Field(gt=0)]
    delta: Fraction
    steps: Count
    sample_rate: Annotated[float, Field(gt=0, le=1)]
    name: Text
    unit: Text | None
    num_units: Count | None
    clip_norm: Positive
    ledger: Path | None
    lifetime_epsilon: Epsilon | None
    max_records_per_unit: Count | None
    physical_batch_size: Count
    precision: Literal["auto", "fp32", "bf16"]
    num_workers: Annotated[int, Field(ge=0)]


@dataclass(frozen=True)
class LoopData:
    """What the checks before a charge need of a loop's data. The counts are exact."""

    num_units: int
    num_records: int
    digest: str


class LoopAccount:
    """Making one decides whether a loop resumes, is new or is refused, and charges nothing.

    Guarantee: however many loops, threads or processes take up one charge, `counted` returns at most
    `steps` times for it. All ranks make it, and call `pay` and `counted` together.
    """

    def __init__(
        self, settings: LoopSettings, model: nn.Module, data: LoopData, ranks: Ranks, *, rerun: bool
    ) -> None:
        self._settings, self._model, self._data, self._ranks = settings, model, data, ranks
        self._is_private = settings.epsilon < math.inf
        self._ledger = open_ledger(
            settings.ledger.expanduser().absolute() if settings.ledger else ledger_path(None)
        )
        self._data_set = DataSet(
            settings.name, settings.unit, None, settings.delta, settings.lifetime_epsilon
        )
        self._plan = digest(
            LOOP, settings.model_dump_json(include={"epsilon", "delta", "steps", "sample_rate", "num_units"})
        )
        shapes = sorted(tuple(parameter.shape) for parameter in model.parameters())
        self._identity = digest(self._plan, settings.unit, shapes)
        self._digests = digests_of(model)
        self._charge, self.queries, self._start, self._total = ranks.from_leader(lambda: self._open(rerun))
        self.first_step = self.steps_taken
        self.origin: Origin | None = ranks.from_leader(
            lambda: self._lineage_in(self._charge)[0] if self._charge else None
        )
        """This loop's entry in the lineage, once it has been charged."""
        self._ids = ranks.from_leader(lambda: own_ids(self._ledger, settings.name))
        self._after_what_ifs = ranks.from_leader(lambda: has_what_ifs(self._ledger, settings.name))

    @property
    def steps_taken(self) -> int:
        return _steps_taken(self._charge) if self._charge else 0

    @property
    def earlier_epsilon(self) -> float:
        """What the model had cost the same data when the loop began."""
        return sum(origin.epsilon or 0 for origin in self._start if origin.data_set in self._ids)

    def lineage(self) -> Lineage:
        """Of the model as it is now, which other loops may have trained since this one began."""
        return self._lineage_at(digests_of(self._model))

    def pay(self) -> Budget:
        """Charge, unless the loop resumes."""
        self._digests = digests_of(self._model)  # Other weights may have been loaded by now.
        self._ranks.from_leader(self._require_own_weights)
        self._start = self._ranks.from_leader(lambda: self._start_with(self._start, self._charge))
        self._charge, self.origin, self._total, budget = self._ranks.from_leader(self._pay)
        self._ids = self._ranks.from_leader(lambda: own_ids(self._ledger, self._settings.name))
        note_training(self._model, self._digests, (self.origin, *self._start))
        return budget

    def counted(self, step: int, compute: Callable[[], Tensor]) -> Tensor:
        """The step's gradient, once the ledger has counted it. It is computed while the disk is busy."""
        if step != self.steps_taken:
            raise PrivacyRefusal(f"step {step} has been taken already, by a copy of this loop")
        moved = changed(self._digests.values(), some_digests(self._model))  # A caller may save any step.
        with ThreadPoolExecutor(1, thread_name_prefix="mixmin-ledger") as writer:
            noted: Future[Charge] = Future()
            if self._ranks.leads:
                noted = writer.submit(self._note, {STEPS_TAKEN: str(step + 1)}, moved)
                if self._settings.num_workers and step == self.first_step:
                    wait([noted])  # Workers are forked in the first step, when no thread may hold a lock.
            gradient = compute()
        self._charge = self._ranks.from_leader(noted.result)
        return gradient

    def has_moved(self) -> bool:
        """Whether any weight has changed since the loop paid."""
        return digests_of(self._model) != self._digests

    def note_weights(self) -> None:
        """So that the weights, as they are now, bring their lineage to whatever starts from a copy."""
        if self._ranks.leads:
            now = digests_of(self._model)
            note_trained(self._ledger, self._digests.values(), now.values(), self._lineage_at(now))

    def statement(self) -> Statement:
        """One rank may ask by itself. Only the leader's knows what has happened since the loop began."""
        start = tuple(origin for origin in self.lineage() if origin != self.origin)
        if self._is_private:
            require_private(start)
        return Statement(
            self._settings.epsilon,
            self._settings.delta,
            self._settings.unit,
            self.queries,
            all_runs=(self._charge and self._ranks.leads and self._total_now()) or self._total,
            not_private_because=None if self._is_private else "epsilon is inf",
            inherited=inherited_guarantees(start, self._ids),
            after_what_ifs=self._is_private and self._after_what_ifs,
            starts_in_memory=True,
            in_own_loop=True,
        )

    def _lineage_at(self, digests: Digests) -> Lineage:
        since = lineage_of(self._model, digests, self._ledger) if self._ranks.leads else ()
        return tuple(dict.fromkeys(filter(None, (self.origin, *since, *self._start))))

    def _open(self, rerun: bool) -> tuple[Charge | None, tuple[Query, ...], Lineage, Total | None]:
        settings = self._settings
        if self._is_private:
            set_cap(self._ledger, self._data_set)
        charges = self._ledger.charges(settings.name)
        alike = [one for one in charges if one.stage == LOOP and one.fingerprint[_SETTINGS] == self._identity]
        if alike and _steps_taken(charge := alike[-1]) < settings.steps and not rerun:
            log.warning(
                "Going on with the unfinished loop on %r from step %d of %d, under its charge. Pass "
                "rerun=True to take all steps under a new one.",
                *(settings.name, _steps_taken(charge), settings.steps),
            )
            return charge, charge.queries, self._start_with((), charge), self._total_now()
        self._check()
        start, queries = self._start_with((), None), self._calibrate()
        total = self._ledger.quote(self._data_set, self._plan, queries) if self._is_private else None
        return None, queries, start, total

    def _require_own_weights(self) -> None:
        """A script that starts again from its top would give a fresh model only the last steps."""
        origin, ledger = self.origin, self._ledger
        if (
            self._charge is None
            or origin is None
            or not ledger.knows_models_of(origin.charge or origin.data_set)
        ):
            return
        if origin not in lineage_of(self._model, self._digests, ledger):
            raise PrivacyRefusal(
                f"an unfinished loop on {self._settings.name!r} has these settings and has taken "
                f"{self.steps_taken} of its {self._settings.steps} steps, with other weights than this "
                "model's. Load its checkpoint to go on, or pass rerun=True to take all steps under a new "
                "charge"
            )

    def _check(self) -> None:
        """Before a new charge: when the loop is made, and again when it pays, which may be much later."""
        settings, data = self._settings, self._data
        if self._is_private:
            require_sizes(
                settings.delta, settings.num_units, num_units=data.num_units, num_records=data.num_records
            )
            require_round({"delta": settings.delta, "sample_rate": settings.sample_rate})
            require_one_name(self._ledger, settings.name, lambda: {PRIVATE_DATA: data.digest})

    def _start_with(self, known: Lineage, resumed: Charge | None) -> Lineage:
        """What the model owes to anything but this loop's own charge."""
        own, *earlier = self._lineage_in(resumed) if resumed else (None,)
        found = dict.fromkeys((*lineage_of(self._model, self._digests, self._ledger), *known, *earlier))
        start = tuple(origin for origin in found if origin is not None and origin != own)
        if self._is_private:
            require_private(start)
        return start

    def _calibrate(self) -> tuple[Query, ...]:
        settings = self._settings
        with explained("no noise fits this epsilon and delta"):
            plan = plan_run(
                epsilon=settings.epsilon,
                delta=settings.delta,
                composition="sequential",
                weights_share=0,
                validation_share=0,
                test_share=0,
                needs_count=settings.num_units is None,
                sample_rate=settings.sample_rate,
                steps=settings.steps,
            )
        return tuple(replace(query, partition="all") for query in plan.queries)

    def _pay(self) -> tuple[Charge, Origin, Total | None, Budget]:
        settings = self._settings
        if self._charge is None:
            self._check()
            inputs = {
                PRIVATE_DATA: self._data.digest,
                _SETTINGS: self._identity,
                "epsilon": repr(settings.epsilon),
                "delta": repr(settings.delta),
                _START: to_json(self._start),
                STEPS_TAKEN: "0",
            } | ({"private.unit": settings.unit} if settings.unit else {})
            if self._is_private:
                require_charged(self._ledger, settings.name, self._start)
            request = Request(secrets.token_hex(8), LOOP, self._plan, self._is_private, inputs, self.queries)
            self._charge = self._ledger.charge(self._data_set, request, keeps_key=False)
        elif self._start != self._lineage_in(self._charge)[1:]:
            self._charge = self._note({_START: to_json(self._start)})
        budget = Budget(self.queries, SecretKey.generate(), settings.num_units)
        # The noisy count was paid for once, so it is drawn once.
        if _UNITS not in self._charge.fingerprint:
            self._charge = self._note(
                {_UNITS: str(round(budget.expected_units(FINETUNE, self._data.num_units)))}
            )
        budget = replace(budget, num_units=int(self._charge.fingerprint[_UNITS]))
        return self._charge, self._lineage_in(self._charge)[0], self._total_now(), budget

    def _note(self, changes: dict[str, str], digests: Sequence[str] = ()) -> Charge:
        assert self._charge is not None
        noted = replace(self._charge, fingerprint=self._charge.fingerprint | changes)
        lineage = to_json(tuple(filter(None, (self.origin, *self._start))))
        if not self._ledger.swap(self._charge, noted.fingerprint, digests, lineage):
            raise PrivacyRefusal(
                f"the charge for this loop has changed in the ledger {self._ledger.path}. If another loop "
                "with the same settings is taking its steps, pass rerun=True to give each a charge of its own"
            )
        return noted

    def _lineage_in(self, charge: Charge) -> Lineage:
        name, inputs = self._settings.name, charge.fingerprint
        delta, unit = float(inputs["delta"]), inputs.get("private.unit", RECORD)
        own = origin_of(charge, self._ledger, name, float(inputs["epsilon"]), delta, unit)
        return own, *from_json(inputs[_START])

    def _total_now(self) -> Total | None:
        return self._ledger.total(self._settings.name) if self._is_private else None


def _steps_taken(charge: Charge) -> int:
    return int(charge.fingerprint[STEPS_TAKEN])

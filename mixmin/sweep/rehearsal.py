"""A sweep in which public records play the private ones. It opens no private data, nor the user's ledger."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixmin.data.private import PrivateData
from mixmin.data.records import Records, string_array
from mixmin.errors import InputError
from mixmin.privacy.keys import SecretKey, tag_units
from mixmin.privacy.selection import unit_losses
from mixmin.progress import log
from mixmin.runs.fingerprint import PRIVATE_DATA
from mixmin.runs.nested import NestedRun
from mixmin.runs.run import Run, open_run
from mixmin.storage import write_json
from mixmin.sweep.grid import Candidate
from mixmin.sweep.training import CandidateTrainer
from mixmin.tasks import Task

RESULTS = "sweep.json"

_LARGEST_SHARE_HELD_OUT = 0.5
_SHARE_FOR_JUDGING = 1 / 3
_FEWEST_UNITS = 12
_KEY = SecretKey.insecure(0)


class _RehearsalRun(NestedRun):
    @cached_property
    def task(self) -> Task:
        return self._parts[0]

    @cached_property
    def private_data(self) -> PrivateData[Any]:
        return PrivateData(_repeated(self._parts[1], self._num_units))

    @property
    def judged(self) -> Records[Any]:
        """Held apart both from the sources and from the records that play the private ones."""
        return self._parts[2]

    @cached_property
    def _parts(self) -> tuple[Task, Records[Any], Records[Any]]:
        task = self.new_task(self.cache)
        held = task.public.hold_out(self._choose)
        judged = _first_units(held, math.ceil(_SHARE_FOR_JUDGING * len(set(held.split_ids))), "judged")
        return task, held.select(~judged), held.select(judged)

    @property
    def _num_units(self) -> int:
        assert self.config.private.num_units is not None
        return self.config.private.num_units

    def _choose(self, records: Records[Any]) -> NDArray[np.bool_]:
        available = len(set(records.split_ids))
        if available < _FEWEST_UNITS:
            raise InputError(f"public: a rehearsal needs a set with at least {_FEWEST_UNITS} units")
        wanted = max(self._num_units / (1 - _SHARE_FOR_JUDGING), _FEWEST_UNITS)
        return _first_units(records, math.ceil(min(wanted, _LARGEST_SHARE_HELD_OUT * available)), "held out")


def rehearse(candidates: Sequence[Candidate]) -> dict[str, Any]:
    """Train all candidates on held-out public records, in OUTPUT/rehearsal, and return what its sweep.json
    holds."""
    if not all(candidate.config.public for candidate in candidates):
        raise InputError("public: a rehearsal takes its records from the public sets, and there are none")
    if candidates[0].config.private.num_units is None:
        raise InputError(
            "private.num_units: a rehearsal cuts the public data to this size, so give a rough count"
        )
    candidates = [_for_rehearsing(candidate) for candidate in candidates]
    with open_run(
        candidates[0].config, lambda *parts: _RehearsalRun(*parts, cache=parts[1].private / "cache")
    ) as run:
        trainer, judged = CandidateTrainer(run, _RehearsalRun), _judged(run)
        entries = [trainer.enter(candidate) for candidate in candidates]
        if len({entry.data[PRIVATE_DATA] for entry in entries}) > 1:
            raise InputError(
                "the grid changes the public set from which the rehearsal takes its records, so its "
                "candidates could not be compared"
            )
        losses = []
        for number, entry in enumerate(entries, start=1):
            log.info("Candidate %d of %d: %s", number, len(entries), ", ".join(entry.candidate.cells))
            trainer.train(entry, may_rerun=[one.output for one in (entry.weights, entry.model) if one])
            losses.append(trainer.losses(entry, _judged)[:, 0])
        by_unit = unit_losses(np.stack(losses, axis=1), judged.units()[1])
        winner = int(by_unit.mean(axis=0).argmin())
        errors = (by_unit - by_unit[:, [winner]]).std(axis=0, ddof=1) / math.sqrt(len(by_unit))
        result = {
            "format": 1,
            "winner": winner,
            "distinct_units": len({unit.partition("/")[2] for unit in run.private_data.records.split_ids}),
            "judged_units": len(by_unit),
            "candidates": [
                {"settings": candidate.settings, "loss": loss, "standard_error": error}
                for candidate, loss, error in zip(
                    candidates, by_unit.mean(axis=0).tolist(), errors.tolist(), strict=True
                )
            ],
        }
        run.ranks.from_leader(lambda: write_json(run.folder.root / RESULTS, result))
        return result


def _for_rehearsing(candidate: Candidate) -> Candidate:
    """With a ledger of its own, and the same split and noise for all, which steadies the ranking."""
    config = candidate.config
    output = config.output / "rehearsal"
    rehearsing = {"ledger": output / "private" / "ledger.sqlite", "insecure_seed": config.seed}
    changed = {
        "output": output,
        "private": config.private.model_copy(update={"name": "stand-ins from public data"}),
        "privacy": config.privacy.model_copy(update=rehearsing),
    }
    return replace(candidate, config=config.model_copy(update=changed))


def _judged(run: Run) -> Records[Any]:
    assert isinstance(run, _RehearsalRun)
    return run.judged


def _first_units(records: Records[Any], count: int, purpose: str) -> NDArray[np.bool_]:
    """The same for every candidate, whatever its seed."""
    draws = _KEY.uniform_per_unit(tag_units(records.split_ids), purpose)
    return np.asarray(draws <= np.unique(draws)[count - 1])


def _repeated(records: Records[Any], num_units: int) -> Records[Any]:
    """Exactly `num_units` units. Too few are repeated under new ids, to give the noise its true weight."""
    units, owners = records.units()
    copies, rows = np.divmod(np.arange(math.ceil(num_units / len(units)) * len(records)), len(records))
    kept = copies * len(units) + owners[rows] < num_units
    ids = [f"{copy}/{units[owners[row]]}" for copy, row in zip(copies[kept], rows[kept], strict=True)]
    return replace(records.select(rows[kept]), ids=string_array(ids))

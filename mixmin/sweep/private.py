"""A sweep on private data: priced, confirmed, charged stage by stage, and stated as a whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mixmin.data.records import Records
from mixmin.errors import InputError, Outdated, PrivacyRefusal
from mixmin.privacy.ledger import Planned, Total
from mixmin.privacy.plan import SELECT
from mixmin.privacy.selection import choose_best
from mixmin.progress import log
from mixmin.runs import stages
from mixmin.runs.checks import check_before_stage
from mixmin.runs.fingerprint import CANDIDATES, Fingerprint, changes, listed
from mixmin.runs.folder import MODEL, SELECTION, WEIGHTS, RunFolder
from mixmin.runs.run import Run, open_run
from mixmin.runs.stage import Stage, open_stage
from mixmin.runs.stages import StageSpec
from mixmin.runs.status import status, statuses
from mixmin.runs.stored_config import StoredConfig, write_config
from mixmin.storage import digest, digest_files, read_json, write_json
from mixmin.sweep.grid import Candidate
from mixmin.sweep.price import Price
from mixmin.sweep.training import CandidateTrainer, Entry
from mixmin.sweep.winner import release_winner

_RIVALS = "compared.json"

Confirm = Callable[[Total], None]
"""Told what the data set's total will be, before anything is charged. It stops the sweep by raising."""


def sweep_privately(
    candidates: Sequence[Candidate], price: Price, *, confirm: Confirm, rerun: bool = False
) -> dict[str, Any]:
    """Train all candidates, release the best, and return what selection.json holds.

    Guarantee: the release is a function of the candidates' mechanisms and of `select`, which reads the
    validation units alone, and its statement lists them all. Nothing is charged that `confirm` was not told.
    """
    first = candidates[0].config
    privacy = first.privacy.model_copy(update={"epsilon": price.epsilon})
    with open_run(first.model_copy(update={"privacy": privacy}), rerun=True) as run:
        _require_own_folder(run)
        run.has_stated_total = True
        run.plan, trainer = price.selection, CandidateTrainer(run)
        entries = [trainer.enter(candidate) for candidate in candidates]
        run.ranks.from_leader(lambda: _require_unchanged(run, entries, rerun))
        run.ranks.from_leader(lambda: _require_rivals(entries))
        selection = replace(
            stages.SELECTION,
            fingerprint=lambda run: _data_of(entries) | _models(run, entries),
        )

        owed = _owed(trainer, entries, rerun)
        if owed and not rerun and (run.folder.release / SELECTION).exists():
            raise Outdated(
                f"{next(iter(owed))} has no result, although the sweep has released a winner. Restore "
                "it, or add --rerun to be told the price of making it"
            )
        if owed or not _is_paid(run, [selection], rerun):
            owed[run.config.output] = (run.plan_name, run.plan.queries)
            if first.not_private_because is None:
                run.ranks.from_leader(
                    lambda: confirm(run.account.ledger.quote_in_turn(run.account.data_set, [*owed.values()]))
                )
        run.ranks.from_leader(lambda: _store(run, entries))

        for number, entry in enumerate(entries, start=1):
            log.info("Candidate %d of %d: %s", number, len(entries), ", ".join(entry.candidate.cells))
            trainer.train(entry, may_rerun=owed)

        again = run.config.output in owed and status(run, selection).state == "outdated"
        with open_stage(
            run, selection, rerun=again, publish=lambda own: release_winner(own, trainer, entries)
        ) as stage:
            if stage.pending:
                _select(stage, trainer, entries)
        return read_json(run.folder.release / SELECTION)


def _select(stage: Stage, trainer: CandidateTrainer, entries: Sequence[Entry]) -> None:
    def validation(run: Run) -> Records[Any]:
        return stage.run.partition(run.private_data.records, "validation")

    losses, what_if = np.stack([trainer.losses(entry, validation).T for entry in entries], axis=2)
    _, owners = stage.records.units()
    stage.run.ranks.from_leader(lambda: _note_rivals([entry.model.output for entry in entries]))
    with stage.charge() as budget:
        mechanism, key = budget.mechanism(SELECT), budget.key(SELECT)
        choice = choose_best(losses, owners, mechanism=mechanism, key=key, what_if=what_if)
        stage.save(
            {"format": 1, "winner": choice.best, "totals": choice.totals.tolist(), "noise": choice.noise}
        )


def _owed(trainer: CandidateTrainer, entries: Sequence[Entry], rerun: bool) -> dict[Path, Planned]:
    """What is still to be charged, in the order in which it will be, by the folder of the run that pays."""
    owed: dict[Path, Planned] = {}
    for entry in entries:
        if entry.weights is not None and entry.weights.output not in owed:
            with trainer.open(entry.weights) as run:
                if not _is_paid(run, [stages.WEIGHTS], rerun):
                    check_before_stage(run, is_charged=True)
                    owed[run.config.output] = (run.plan_name, run.plan.stages[stages.WEIGHTS.name])
        with trainer.open(entry.model) as run:
            has_begun = run.ranks.from_leader((run.folder.release / WEIGHTS).exists)
            if not (has_begun and _is_paid(run, [stages.BACKBONE, stages.MODEL], rerun)):
                check_before_stage(run, is_charged=True)
                owed[run.config.output] = (run.plan_name, run.plan.stages[stages.MODEL.name])
    return owed


def _is_paid(run: Run, specs: Sequence[StageSpec], rerun: bool) -> bool:
    """Whether the last of these stages can be resumed or reused."""
    found = statuses(run, specs).get(specs[-1].name)
    if found and found.state == "outdated" and not rerun:
        raise Outdated(f"{found.reason}, or add --rerun to be told the price of running it again")
    return found is not None and found.is_paid


def _data_of(entries: Sequence[Entry]) -> Fingerprint:
    return {name: digest(sorted({entry.data[name] for entry in entries})) for name in entries[0].data}


def _models(run: Run, entries: Sequence[Entry]) -> Fingerprint:
    paths = [RunFolder.of(entry.model).release / MODEL for entry in entries]
    found = run.ranks.from_leader(lambda: [digest_files(path) for path in paths if path.exists()])
    return {CANDIDATES: digest(found)}


def _state(run: Run) -> Path:
    return run.folder.private / "sweep" / f"{run.folder.release.name}.json"


def _store(run: Run, entries: Sequence[Entry]) -> None:
    """The grid, and the defaults that its candidates share."""
    if not run.folder.config.exists():
        first, *others = (StoredConfig.of(entry.model) for entry in entries)
        shared = {
            key: value
            for key, value in first.settings.items()
            if key not in first.given and all(other.settings.get(key) == value for other in others)
        }
        write_config(run.folder, StoredConfig(shared, [], first.basis))
    write_json(_state(run), {"format": 2, "inputs": _data_of(entries), "candidates": _folders(entries)})


def _folders(entries: Sequence[Entry]) -> list[str]:
    return sorted(entry.model.output.name for entry in entries)


def _require_unchanged(run: Run, entries: Sequence[Entry], rerun: bool) -> None:
    if rerun or not _state(run).exists():
        return
    before = read_json(_state(run), newest_format=2)
    changed = changes(before["inputs"], _data_of(entries), finished=True)
    if changed := changed or ["the candidates' settings"] * (before["candidates"] != _folders(entries)):
        raise Outdated(
            f"since the sweep in {run.config.output} began, this has changed: {listed(changed)}. Put it "
            "back, or add --rerun to be told the price of what is new; unchanged candidates are kept"
        )


def _note_rivals(folders: Sequence[Path]) -> None:
    for folder in folders:
        write_json(folder / _RIVALS, {"format": 1, "candidates": [one.name for one in folders]})


def _require_rivals(entries: Sequence[Entry]) -> None:
    """A model that is kept for beating others owes that to them, so the statement must list them too."""
    folders = [entry.model.output for entry in entries]
    notes = [folder / _RIVALS for folder in folders if (folder / _RIVALS).exists()]
    if {name for note in notes for name in read_json(note)["candidates"]} - {one.name for one in folders}:
        raise PrivacyRefusal(
            "this grid keeps some of the candidates among which a winner has been chosen, and drops others, "
            "so its statement would leave out models that led to the choice. Keep them all, or give the "
            "sweep another output"
        )


def _require_own_folder(run: Run) -> None:
    """A sweep publishes its selection before its weights, and withdraws it after them."""
    if run.folder.previous.exists():
        raise InputError(f"output: {run.folder.root} is an update's; give the sweep another output")
    if run.ranks.from_leader(
        lambda: (run.folder.release / WEIGHTS).exists() and not (run.folder.release / SELECTION).exists()
    ):
        raise InputError(
            f"output: {run.folder.release} holds the result of an ordinary run; give the sweep another output"
        )
